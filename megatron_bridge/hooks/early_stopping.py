"""Stops a run that has stopped getting better."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import NonNegative
from megatron_bridge.config.units import PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import InputError, suggest


class EarlyStopping(Hook):
    """Stop the run when a validation metric no longer improves."""

    metric: str = "val/loss"
    """A metric of the validations."""
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    patience: PositiveCount = 5
    """Stop after this many validations in a row fail to beat the best."""
    min_delta: NonNegative = 0.0
    """By how much one must beat it."""

    _best: float | None = None
    _since_best: int = 0

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if not recipe.data.has("valid"):
            yield "it needs validation data. Set data.valid or data.split."

    def improves(self, value: float, best: float) -> bool:
        """Whether `value` beats the best so far."""
        return (best - value if self.mode == "min" else value - best) > self.min_delta

    def on_eval_end(self, event: events.EvalEnd) -> None:
        if event.split != "valid":
            return
        if self.metric not in event.metrics:
            raise InputError(
                f"there is no metric {self.metric}. {suggest(self.metric, event.metrics)}"
            )
        value = event.metrics[self.metric]
        if math.isfinite(value) and (self._best is None or self.improves(value, self._best)):
            self._best, self._since_best = value, 0
            return
        self._since_best += 1
        if self._since_best >= self.patience:
            event.run.request_stop(
                f"{self.metric} has not improved in {self._since_best} evaluations"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "best": self._best, "since_best": self._since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self._best, self._since_best = state["best"], state["since_best"]
