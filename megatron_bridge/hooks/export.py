"""Exports the final model for transformers, peft or Megatron-LM."""

from collections.abc import Iterable
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat


class Export(Hook):
    """Export the model when the run finishes or is stopped, but not when it is interrupted."""

    path: Path | None = None
    """The folder to write. By default `export` in the run's folder."""
    weights: str = LIVE
    """`live`, or a parameter state such as `ema`, whose hook must run before this one."""
    format: ExportFormat = "huggingface"
    """`huggingface` is the whole model, with its adapters merged in. `peft` is the LoRA adapter
    alone, and `megatron` a `torch_dist` checkpoint for Megatron-LM.
    """
    dtype: DType | None = None
    """By default the run's precision. `fp32` keeps the master weights exactly."""
    ignore_patches: bool = False
    """Export despite patches. Set it only if patched modules compute the same as unpatched ones."""

    after: Names = ("ema",)

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if recipe.model.moe is not None and self.format == "megatron":
            yield "a model with experts (model.moe) cannot be exported for Megatron. Change format."

    def on_train_start(self, event: events.TrainStart) -> None:
        event.run.export_at_end(
            self.path or event.run.directory / "export",
            weights=self.weights,
            format=self.format,
            dtype=self.dtype,
            ignore_patches=self.ignore_patches,
        )
