"""The hook that detects stragglers: slow ranks that the others wait for."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Ranks
from megatron_bridge.hooks.profiling import clock

_log = logging.getLogger(__name__)


class Stragglers(Hook):
    """Detect a straggler: a rank that is slower than the others.

    It compares each rank's forward and backward time with the same stage's other data-parallel
    replicas. Tensor- and context-parallel ranks wait for each other in those passes, so they are
    reported together.
    """

    needs_every_step = True

    window: PositiveCount = 20
    """The number of steps between comparisons. Each comparison is a collective."""
    threshold: Annotated[float, Field(gt=1)] = 1.3
    """A rank is slow if it takes more than this many times the median of its peers."""
    patience: PositiveCount = 2
    """Warn about a rank that is slow in this many consecutive windows."""
    stop: bool = False
    """After the warning, save and stop as `interrupted`, so the job can be requeued elsewhere."""

    _marks: list[Any] = []  # noqa: RUF012
    _steps: list[list[Any]] = []  # noqa: RUF012
    _slow_for: dict[int, int] = {}  # noqa: RUF012

    def ratios(self, times: Sequence[tuple[Ranks, float]]) -> dict[int, float]:
        """Each rank's time divided by the median time of the same role across the replicas."""
        alike: dict[tuple[int, ...], dict[int, float]] = {}
        for ranks, seconds in times:
            role = ranks.pp_rank, ranks.cp_rank, ranks.tp_rank
            alike.setdefault(role, {})[ranks.rank] = seconds
        return {
            # The lower median, so that of two replicas the faster one sets the pace.
            rank: seconds / statistics.median_low(group.values())
            for group in alike.values()
            for rank, seconds in group.items()
        }

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if recipe.parallel.uses_fsdp or recipe.parallel.ep > 1:
            yield (
                "with parallel.ep, or shard set to gradients or parameters, replicas wait for each "
                "other inside every pass, so none stands out. Remove this hook."
            )

    def on_train_start(self, event: events.TrainStart) -> None:
        self._marks, self._steps, self._slow_for = [], [], {}
        if event.run.ranks.dp_size == 1 and event.run.ranks.is_main:
            _log.warning("With one data-parallel replica, no rank can be found to straggle.")

    def on_forward_start(self, event: events.Event) -> None:
        self._marks.append(clock.mark(event.run))

    on_forward_end = on_backward_start = on_backward_end = on_forward_start

    def on_step_end(self, event: events.StepEnd) -> None:
        run = event.run
        self._steps.append(self._marks)
        self._marks = []
        if len(self._steps) < self.window:
            return
        seconds = statistics.median(map(_busy_seconds, self._steps))
        self._steps = []
        ratios = self.ratios(run.gather((run.ranks, seconds)))
        slow = [rank for rank, ratio in ratios.items() if ratio > self.threshold]
        self._slow_for = {rank: self._slow_for.get(rank, 0) + 1 for rank in slow}
        if not run.ranks.is_main:
            return
        slowest = max(ratios, key=ratios.__getitem__)
        run.log("straggler/rank", slowest)
        run.log("straggler/ratio", ratios[slowest])
        if found := [rank for rank in slow if self._slow_for[rank] == self.patience]:
            reason = ", ".join(
                f"rank {rank} takes {ratios[rank]:.1f} times as long" for rank in found
            )
            _log.warning("Straggling at step %d: %s as its stage's others.", event.step, reason)
            if self.stop:
                run.request_stop(f"{reason} as its stage's others", requeue=True)
                run.request_save(background=False)


def _busy_seconds(marks: list[clock.Mark]) -> float:
    return sum(map(clock.seconds_between, marks[0::2], marks[1::2]))
