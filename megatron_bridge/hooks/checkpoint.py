"""The hook that decides when to save a checkpoint, and which checkpoints to keep."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Interval, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.progress import Progress, SavedCheckpoint
from megatron_bridge.errors import suggest

_log = logging.getLogger(__name__)


class Checkpoint(Hook):
    """Save checkpoints periodically, at the last step and on a stop, and delete old ones.

    Nothing is deleted before a newer checkpoint is committed.
    """

    every: Interval | None = Interval(1000)
    """The save interval. With null, save only at the last step and on a stop."""
    background: bool = True
    """Save asynchronously: copy the state to host memory, and write it while training continues."""
    keep: PositiveCount | None = 3
    """How many of the latest checkpoints to keep. With null, all are kept."""
    keep_every: Interval | None = None
    """Also keep the first checkpoint after each multiple of this interval."""
    best: str | None = None
    """An evaluation metric, such as `val/loss`. Save whenever it improves, and keep the best."""
    best_mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest value of `best` is the best."""

    _best_score: float = math.inf
    _has_evaluated: bool = False
    _has_warned: bool = False

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if self.best is not None and not recipe.data.has("valid"):
            yield "`best` needs validation data. Set data.valid or data.split."

    def score(self, value: float | None) -> float:
        """The score by which a value of the metric `best` is ranked. Lower is better."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.best_mode == "min" else -value

    def to_keep(self, checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
        """Choose which of the run's checkpoints to keep. They are given oldest first."""
        kept = list(checkpoints if self.keep is None else checkpoints[-self.keep :])
        kept += [each for each in checkpoints if each.tags]
        if self.keep_every is not None:
            firsts = {each.progress.intervals(self.keep_every): each for each in checkpoints[::-1]}
            kept += [each for intervals, each in firsts.items() if intervals > 0]
        if rated := [each for each in checkpoints if self.best in each.metrics]:
            kept.append(min(rated, key=self._score_of))
        return kept

    def on_train_start(self, event: events.TrainStart) -> None:
        if not event.resumed:
            self._best_score = math.inf
        if self.background and self._saves_before_the_end(event.run.progress):
            event.run.expect_saves()

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        self._best_score = min(map(self._score_of, event.run.checkpoints), default=math.inf)

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.every is not None:
            event.run.request_save(background=self.background)

    def on_last_step(self, event: events.LastStep) -> None:
        event.run.request_save(background=False)

    def on_eval_end(self, event: events.EvalEnd) -> None:
        self._has_evaluated = True

    def on_metrics_ready(self, event: events.MetricsReady) -> None:
        if self.best is None or not self._has_evaluated:
            return
        self._has_evaluated = False
        if (score := self.score(event.metrics.get(self.best))) < self._best_score:
            self._best_score = score
            event.run.request_save(background=self.background)
        if self.best not in event.metrics and not self._has_warned and event.run.ranks.is_main:
            self._has_warned = True
            hint = suggest(self.best, event.metrics)
            _log.warning(
                "The best checkpoint is by %s, which is no metric here. %s", self.best, hint
            )

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        if event.run.ranks.is_main:
            kept = {each.step for each in self.to_keep(event.run.checkpoints)}
            for checkpoint in event.run.checkpoints:
                if checkpoint.step not in kept:
                    event.run.request_delete(checkpoint)

    def _saves_before_the_end(self, now: Progress) -> bool:
        if self.every is None:
            return self.best is not None
        if self.best is not None or self.every.unit in ("seconds", "tokens"):
            return True
        near_end = replace(now, step=now.total_steps - 1, samples=now.total_samples - 1)
        return near_end.intervals(self.every) > now.intervals(self.every)

    def _score_of(self, checkpoint: SavedCheckpoint) -> float:
        return self.score(checkpoint.metrics.get(self.best or ""))
