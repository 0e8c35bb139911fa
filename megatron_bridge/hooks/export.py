"""The final model, in a form that other programs load."""

from collections.abc import Iterable
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat


class Export(Hook):
    """Export the model when the run finishes, or is stopped for good."""

    path: Path | None = None
    """The folder to write. By default `export` in the run's folder."""
    weights: str = LIVE
    """`live`, or a parameter state such as `ema`, whose hook must run before this one."""
    format: ExportFormat = "huggingface"
    """`huggingface` is the whole model, with any LoRA merged in. `peft` is the adapter alone, and
    `megatron` a checkpoint for Megatron.
    """
    dtype: DType | None = None
    """By default the run's precision. `fp32` keeps the master weights exactly."""
    ignore_patches: bool = False
    """Vouches that patched modules compute what the plain ones do."""

    after: Names = ("ema",)

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if recipe.model.moe is not None:
            yield "a model with experts (model.moe) cannot be exported. Set hooks.export=false."

    def on_train_start(self, event: events.TrainStart) -> None:
        event.run.export_at_end(
            self.path or event.run.directory / "export",
            weights=self.weights,
            format=self.format,
            dtype=self.dtype,
            ignore_patches=self.ignore_patches,
        )
