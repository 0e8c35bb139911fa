"""The final model, in a form that other programs load."""

from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.precision import DType
from megatron_bridge.core.run import ExportFormat


class Export(Hook):
    """Export the model when the run finishes, or is stopped for good."""

    path: Path | None = None
    """By default `export` in the run's folder."""
    weights: str = events.LIVE
    """Or the name of a parameter state, such as `ema`. Its hook must run before this one."""
    format: ExportFormat = "huggingface"
    dtype: DType | None = None
    """By default the run's precision."""
    ignore_patches: bool = False
    """Vouches that patched modules compute what the plain ones do."""

    after: Names = ("ema",)

    def recipe_problems(self, recipe: Recipe) -> Iterator[str]:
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
