"""Hooks that act when a validation metric stops improving: stop the run, or lower its rate."""

import logging
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Fraction, NonNegative
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run
from megatron_bridge.errors import InputError, suggest

_log = logging.getLogger(__name__)


class _WatchesMetric(Hook):
    metric: str = "val/loss"
    """The validation metric to monitor."""
    mode: Literal["min", "max"] = "min"
    """Whether lower or higher is better."""
    patience: PositiveCount = 5
    """Act after this many consecutive validations without an improvement on the best value."""
    min_delta: NonNegative = 0.0
    """A value must beat the best by more than this to count as an improvement."""

    _best: float | None = None
    _since_best: int = 0
    _measured_on: list[int | None] | None = None
    """The sequence length and the sizes of the validation sources, when `_best` was measured."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if not recipe.data.has("valid"):
            yield "it needs validation data. Set data.valid or data.split."

    def improves(self, value: float, best: float) -> bool:
        """Whether `value` beats the best so far."""
        return (best - value if self.mode == "min" else value - best) > self.min_delta

    def state_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "best": self._best,
            "since_best": self._since_best,
            "measured_on": self._measured_on,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self._best, self._since_best = state["best"], state["since_best"]
            self._measured_on = state.get("measured_on")

    def _record(self, event: events.EvalEnd) -> bool:
        """Returns whether the evaluation counts: an unbroken run would have made it too."""
        if event.split != "valid" or event.due_to_stop:
            return False
        if self.metric not in event.metrics:
            raise InputError(
                f"there is no metric {self.metric}. {suggest(self.metric, event.metrics)}"
            )
        self._follow_validation_data(event.run)
        value = event.metrics[self.metric]
        if math.isfinite(value) and (self._best is None or self.improves(value, self._best)):
            self._best, self._since_best = value, 0
        else:
            self._since_best += 1
        return True

    def _follow_validation_data(self, run: Run) -> None:
        now = [run.recipe.model.seq_length, *(each.size for each in run.sources("valid"))]
        if self._measured_on not in (None, now):
            self._best, self._since_best = None, 0
            if run.ranks.is_main:
                _log.info("The validation data has changed, so the best %s is reset.", self.metric)
        self._measured_on = now

    @property
    def _plateau(self) -> str:
        return f"{self.metric} has not improved in {self._since_best} evaluations"


class EarlyStopping(_WatchesMetric):
    """Stop the run when a validation metric no longer improves."""

    def on_eval_end(self, event: events.EvalEnd) -> None:
        if self._record(event) and self._since_best >= self.patience:
            event.run.request_stop(self._plateau)


class ReduceOnPlateau(_WatchesMetric):
    """Lower the learning rate when a validation metric no longer improves.

    Its factor multiplies the recipe's schedule, so it is most often used with a constant one.
    """

    factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Each reduction multiplies the rate by this."""
    cooldown: Count = 0
    """After a reduction, this many validations do not count towards `patience`."""
    min_scale: Fraction = 0.0
    """The smallest share of the scheduled rate that the reductions may leave."""

    _scale: float = 1.0
    _cooling: int = 0

    def on_eval_end(self, event: events.EvalEnd) -> None:
        if not self._record(event):
            return
        if self._cooling:
            self._cooling, self._since_best = self._cooling - 1, 0
        if self._since_best >= self.patience and self._scale > self.min_scale:
            self._scale = max(self._scale * self.factor, self.min_scale)
            event.run.request_lr_scale(self._scale)
            if event.run.ranks.is_main:
                _log.info("%s. The learning rate is scaled by %g.", self._plateau, self._scale)
            self._since_best, self._cooling = 0, self.cooldown

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scale": self._scale, "cooling": self._cooling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._scale, self._cooling = state["scale"], state["cooling"]
