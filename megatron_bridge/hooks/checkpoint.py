"""The hook that decides when to save a checkpoint, and which checkpoints to keep."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Interval, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.progress import Progress, SavedCheckpoint
from megatron_bridge.core.run import Run
from megatron_bridge.errors import some_of, suggest

_RETENTION = ("keep", "keep_every", "best", "best_mode")

_log = logging.getLogger(__name__)


class Checkpoint(Hook):
    """Save checkpoints periodically, at the last step and on a stop, and delete old ones.

    Nothing is deleted before a newer checkpoint is committed. Nor is a checkpoint that an earlier
    job's option kept, if this job only leaves that option out.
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
    _earlier_options: dict[str, Any] | None = None
    _protected: dict[str, list[int]] = {}  # noqa: RUF012
    """For an option that this job leaves out, the steps that an earlier job kept by it."""
    _is_stricter: bool = False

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
        tagged = [each for each in checkpoints if each.tags]
        return tagged + [each for name in _RETENTION for each in self._kept_by(name, checkpoints)]

    def on_train_start(self, event: events.TrainStart) -> None:
        if not event.resumed:
            self._best_score, self._protected = math.inf, {}
        if self.background and self._saves_before_the_end(event.run.progress):
            event.run.expect_saves()

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        run = event.run
        self._best_score = min(map(self._score_of, _planned(run.checkpoints)), default=math.inf)
        has_changed = self._earlier_options != self._options()
        self._protect(run.checkpoints)
        self._is_stricter = has_changed and bool(self._unwanted(run.checkpoints))
        if run.ranks.is_main:
            self._announce(run.checkpoints)
        if not has_changed:  # the job before may have ended between a save and its pruning
            self._prune(run)

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.every is not None:
            event.run.request_save(background=self.background)

    def on_last_step(self, event: events.LastStep) -> None:
        event.run.request_save(background=False)

    def on_eval_end(self, event: events.EvalEnd) -> None:
        self._has_evaluated |= not event.due_to_stop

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
        # Whoever reads the warning about stricter options, and stops the job, loses nothing.
        self._is_stricter &= event.run.checkpoints[-1].due_to_stop
        if not self._is_stricter:
            self._prune(event.run)

    def state_dict(self) -> dict[str, Any]:
        options = self._earlier_options if self._is_stricter else self._options()
        return {"retention": options, "protected": self._protected}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier_options = state.get("retention")
        self._protected = state.get("protected", {})

    def _options(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(_RETENTION))

    def _kept_by(self, option: str, found: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
        if option == "keep":
            return list(found if self.keep is None else found[-self.keep :])
        if option == "keep_every":
            if self.keep_every is None:
                return []
            firsts = {each.progress.intervals(self.keep_every): each for each in found[::-1]}
            return [each for intervals, each in firsts.items() if intervals > 0]
        rated = [each for each in found if self.best in each.metrics]
        return [min(rated, key=self._score_of)] if rated else []

    def _protect(self, checkpoints: Sequence[SavedCheckpoint]) -> None:
        now, options = self._options(), self._earlier_options
        if options is None:  # they were not recorded, but a surplus shows that they kept more
            options = now | ({"keep": None} if self._unwanted(checkpoints) else {})
        earlier = Checkpoint(**options)
        for name in _RETENTION:
            is_smaller = name == "keep" and (earlier.keep or math.inf) < (self.keep or math.inf)
            if name in self.model_fields_set:
                self._protected.pop(name, None)
            elif options.get(name) != now[name] and not is_smaller:
                kept = earlier._kept_by(name, checkpoints)
                kept += earlier._kept_by(name, _planned(checkpoints))
                if steps := {*self._protected.get(name, ()), *(each.step for each in kept)}:
                    self._protected[name] = sorted(steps)

    def _announce(self, checkpoints: Sequence[SavedCheckpoint]) -> None:
        for name, steps in self._protected.items():
            if count := len({each.step for each in checkpoints}.intersection(steps)):
                _log.info(
                    "Keeping %d checkpoints that an earlier job's `%s` kept. To prune them, set "
                    "that option of the checkpoint hook.",
                    count,
                    name,
                )
        if self._is_stricter:
            _log.warning(
                "The checkpoint hook's options have changed, so the next periodic or final save "
                "will delete the checkpoints of steps %s.",
                some_of([each.step for each in self._unwanted(checkpoints)], limit=10),
            )

    def _unwanted(self, checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
        """Stops' checkpoints are counted apart, or they would push out what a rollback needs."""
        kept = [each for each in self.to_keep(checkpoints) if each.due_to_stop]
        if planned := _planned(checkpoints):
            kept += self.to_keep(planned)
        steps = {each.step for each in kept}.union(*self._protected.values())
        return [each for each in checkpoints if each.step not in steps]

    def _prune(self, run: Run) -> None:
        if run.ranks.is_main:
            for checkpoint in self._unwanted(run.checkpoints):
                run.request_delete(checkpoint)

    def _saves_before_the_end(self, now: Progress) -> bool:
        if self.every is None:
            return self.best is not None
        if self.best is not None or self.every.unit in ("seconds", "tokens"):
            return True
        near_end = replace(now, step=now.total_steps - 1, samples=now.total_samples - 1)
        return near_end.intervals(self.every) > now.intervals(self.every)

    def _score_of(self, checkpoint: SavedCheckpoint) -> float:
        return self.score(checkpoint.metrics.get(self.best or ""))


def _planned(checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    return [each for each in checkpoints if not each.due_to_stop]
