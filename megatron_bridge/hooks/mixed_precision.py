"""The hook for mixed precision: bf16 or fp16, optionally with FP8 or FP4 GEMMs."""

from collections.abc import Iterable
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.precision import (
    DType,
    LossScaling,
    LowPrecision,
    Precision,
    precision_problems,
)


class MixedPrecision(Hook, LossScaling, LowPrecision):
    """Train in bf16 or fp16, optionally FP8 or FP4, with master weights and optimizer in fp32."""

    dtype: DType = "bf16"
    """The dtype of the model's weights and activations. fp16 uses loss scaling."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        return precision_problems(Precision(**self._options()), recipe)

    def on_setup(self, event: events.Setup) -> None:
        event.set_precision(**self._options())

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.dtype == "fp16" and event.run.ranks.is_main:
            event.run.log("loss_scale", event.loss_scale)

    def _options(self) -> dict[str, Any]:
        return self.model_dump(include=set(Precision.model_fields))
