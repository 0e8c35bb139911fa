"""The hook that decides when to save a checkpoint, and which checkpoints to keep."""

import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Interval, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.progress import Progress, SavedCheckpoint
from megatron_bridge.core.run import Run
from megatron_bridge.errors import some_of, suggest
from megatron_bridge.hooks.retention import Retention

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
    _retention: Retention | None = None
    """On the main rank, which alone prunes."""
    _job: str | None = None
    """The job that `_retention` belongs to."""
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
            self._best_score = math.inf
        if event.run.ranks.is_main:
            self._take_over(event.run)
        if self.every is not None and event.resumed and not event.run.checkpoints:
            # With a checkpoint of its own, a branch can roll back and outlive its trunk's.
            event.run.request_save(background=self.background)
        if self.background and self._saves_before_the_end(event.run.progress):
            event.run.expect_saves()

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        run = event.run
        self._best_score = min(map(self._score_of, _planned(run.checkpoints)), default=math.inf)
        if self._job == run.job:  # a rollback, which may have spared a checkpoint
            self._catch_up(run)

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
        run = event.run
        # Whoever reads the warning about stricter options, and stops the job, loses nothing.
        if self._retention and self._is_stricter and not run.checkpoints[-1].due_to_stop:
            self._is_stricter = False
            self._retention.write(run.directory)
        if run.ranks.is_main and not self._is_stricter:
            self._prune(run)

    def _take_over(self, run: Run) -> None:
        """Compare the options with the earlier job's, and protect what those kept."""
        self._job = run.job
        now = self._retention = self._describe(run)
        checkpoints = run.checkpoints
        earlier = Retention.read(run.directory) if checkpoints else now
        is_same = earlier and (earlier.options, earlier.subclass) == (now.options, now.subclass)
        if earlier is None or earlier.subclass != now.subclass:
            # The earlier rule is unknown, but a surplus shows that it kept more.
            surplus = {"keep": None} if self._unwanted(checkpoints) else {}
            earlier = (earlier or now).model_copy(update={"options": now.options | surplus})
            asked = set(now.overridden) if surplus else set()
        else:
            asked = {name for name in _RETENTION if now.is_asked_for(name, earlier)}
        for name in set(_RETENTION) - asked:
            if steps := {*earlier.protected.get(name, ()), *self._lost(name, earlier, checkpoints)}:
                now.protected[name] = sorted(steps)
        self._is_stricter = not is_same and bool(self._unwanted(checkpoints))
        self._announce(checkpoints, now.protected)
        if not self._is_stricter:
            now.write(run.directory)
            self._catch_up(run)  # the job before may have ended between a save and its pruning

    def _describe(self, run: Run) -> Retention:
        kind, prefix = type(self), f"hooks.{run.activity.hook}."
        subclass = ""
        if kind.to_keep is not Checkpoint.to_keep or not self._prunes_as_usual():
            own = {k: v for k, v in self if k not in Checkpoint.model_fields and _is_number(v)}
            subclass = f"{kind.__name__} {zlib.crc32(repr(own).encode())}"
        return Retention(
            options=self.model_dump(mode="json", include=set(_RETENTION)),
            given=[name for name in _RETENTION if name in self.model_fields_set],
            overridden=[name for name in _RETENTION if prefix + name in run.recipe.overridden],
            subclass=subclass,
        )

    def _lost(self, name: str, earlier: Retention, found: Sequence[SavedCheckpoint]) -> set[int]:
        """The steps that the option's earlier value kept, and that its new value may not."""
        before = Checkpoint(**{name: earlier.options.get(name) for name in _RETENTION})
        is_laxer = name == "keep" and (before.keep or math.inf) < (self.keep or math.inf)
        if is_laxer or getattr(before, name) == getattr(self, name):
            return set()
        kept = before._kept_by(name, found) + before._kept_by(name, _planned(found))
        return {each.step for each in kept}

    def _prunes_as_usual(self) -> bool:
        return type(self).on_checkpoint_saved is Checkpoint.on_checkpoint_saved

    def _catch_up(self, run: Run) -> None:
        if run.checkpoints and self._prunes_as_usual() and not self._is_stricter:
            self._prune(run)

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

    def _announce(
        self, checkpoints: Sequence[SavedCheckpoint], protected: dict[str, list[int]]
    ) -> None:
        for name, steps in protected.items():
            if count := len({each.step for each in checkpoints}.intersection(steps)):
                _log.info(
                    "Keeping %d checkpoints that an earlier job's `%s` kept. To prune them, give "
                    "that option of the checkpoint hook as an override.",
                    count,
                    name,
                )
        if self._is_stricter and self._prunes_as_usual():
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
        protected = self._retention.protected.values() if self._retention else ()
        steps = {each.step for each in kept}.union(*protected)
        return [each for each in checkpoints if each.step not in steps]

    def _prune(self, run: Run) -> None:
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


def _is_number(value: object) -> bool:
    return value is None or isinstance(value, int | float | Interval)


def _planned(checkpoints: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    return [each for each in checkpoints if not each.due_to_stop]
