"""The hook that skips loss spikes, and rolls back when a run diverges."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from megatron_bridge.config.sections.base import Positive
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook

# The median absolute deviation of a normal distribution, in standard deviations.
_MAD_PER_SIGMA = 0.6745


class SpikeGuard(Hook):
    """Skip the update on a loss spike or a gradient-norm spike, and roll back on divergence.

    After several consecutive bad steps, it rolls back to a checkpoint before the first of them, and
    skips the data in between.
    """

    needs_every_step = True

    threshold: Positive = 8.0
    """A spike is a loss or log gradient norm this many robust standard deviations above the recent
    median. The deviation counts as at least 1% of the median loss, or 0.15 for the log norm."""
    window: PositiveCount = 100
    """The number of recent good steps from which the median and the deviation are computed."""
    warmup: PositiveCount = 20
    """The number of good steps before spike detection starts."""
    patience: PositiveCount = 5
    """Roll back after this many consecutive spikes or non-finite steps."""
    max_rollbacks: Count = 3
    """The most rollbacks within `forgive_after` steps. If another is needed, the run stops."""
    forgive_after: PositiveCount = 1000
    """The number of steps after which a rollback stops counting towards `max_rollbacks`."""

    _losses: list[float] = []  # noqa: RUF012
    _log_norms: list[float] = []  # noqa: RUF012
    _bad_steps: int = 0
    _is_spike: bool = False

    def is_outlier(self, value: float, history: Sequence[float], least_spread: float) -> bool:
        """Whether `value` is far above `history`, with a deviation of at least `least_spread`."""
        median = statistics.median(history)
        spread = statistics.median(abs(each - median) for each in history) / _MAD_PER_SIGMA
        return value > median + self.threshold * max(spread, least_spread)

    def objection(self, loss: float, grad_norm: float) -> str | None:
        """The reason to skip this update, or None."""
        if len(self._losses) < min(self.warmup, self.window):
            return None
        usual = statistics.median(self._losses)
        if self.is_outlier(loss, self._losses, least_spread=0.01 * abs(usual)):
            return f"a spike in the loss: {loss:.4g}, from about {usual:.4g}"
        if self.is_outlier(_log(grad_norm), self._log_norms, least_spread=0.15):
            usual = math.exp(statistics.median(self._log_norms))
            return f"a spike in the gradient norm: {grad_norm:.4g}, from about {usual:.4g}"
        return None

    def on_train_start(self, event: events.TrainStart) -> None:
        if self.max_rollbacks and all(each.due_to_stop for each in event.run.checkpoints):
            event.run.request_save()  # so that there is always something to roll back to

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        if reason := self.objection(event.loss, event.grad_norm):
            self._is_spike = True
            event.skip(reason)

    def on_step_end(self, event: events.StepEnd) -> None:
        overflowed = not math.isfinite(event.grad_norm) and not _scale_can_fall(event)
        if self._is_spike or overflowed or not math.isfinite(event.loss):
            self._is_spike = False
            self._bad_steps += 1
        elif not event.skipped:
            self._bad_steps = 0
            self._losses = [*self._losses, event.loss][-self.window :]
            self._log_norms = [*self._log_norms, _log(event.grad_norm)][-self.window :]
        if self._bad_steps >= self.patience and event.run.ranks.is_main:
            self._roll_back_or_stop(event)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses, "log_norms": self._log_norms, "bad_steps": self._bad_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._log_norms = state["losses"], state["log_norms"]
        self._bad_steps = state["bad_steps"]

    def _roll_back_or_stop(self, event: events.StepEnd) -> None:
        run = event.run
        reason = f"{self._bad_steps} bad steps in a row"
        recent = [
            each for each in run.rollbacks if each.from_step > event.step - self.forgive_after
        ]
        if len(recent) >= self.max_rollbacks:
            run.request_stop(f"{reason}, and {len(recent)} rollbacks have not helped")
        else:
            run.request_rollback(reason, before=event.step - self._bad_steps + 1)


def _scale_can_fall(event: events.StepEnd) -> bool:
    """While the dynamic fp16 loss scale can still fall, an overflow is normal and not a spike."""
    precision = event.run.precision
    is_dynamic = precision.dtype == "fp16" and precision.loss_scale is None
    return is_dynamic and event.loss_scale > 1.001 * precision.min_loss_scale


def _log(norm: float) -> float:
    """Gradient norms vary by factors, so they are compared as logarithms."""
    return math.log(max(norm, 1e-30))
