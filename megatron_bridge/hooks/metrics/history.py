"""The hook that writes `history.jsonl`, the log of a run's starts, saves, skips and rollbacks."""

import json
import logging
import time
from typing import Any

from megatron_bridge.config.secrets import masked
from megatron_bridge.config.units import Seconds
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run
from megatron_bridge.storage.links import open_to_append

_BETWEEN_STEPS = ("evaluation", "queries", "save", "load", "export")
_log = logging.getLogger(__name__)


class History(Hook):
    """Log each start, save, evaluation, skip, rollback and end, for `megatron-hooks report`.

    Each line also breaks down the time since the previous line. Lines are never removed, so steps
    that were trained twice stay on record.
    """

    needs_every_step = True

    heartbeat: Seconds = 60.0
    """The longest time between lines of `history.jsonl`, and so the most time that goes
    unrecorded if the job is killed."""

    _began: float = 0.0
    _step_began: float = 0.0
    _last_line: float | None = None
    _seconds: dict[str, float] = {}  # noqa: RUF012

    def on_setup(self, event: events.Setup) -> None:
        self._began = time.monotonic()
        self._last_line = None

    def on_train_start(self, event: events.TrainStart) -> None:
        run = event.run
        self._seconds = {}
        if run.ranks.is_main:
            self._last_line = self._began
            self._spend("set-up", self._began)
            resumed = bool(run.checkpoints)  # the first job of a branch is no restart
            self._write(run, "start", resumed=resumed, ranks=run.ranks.world_size, job=run.job)

    def on_step_start(self, event: events.StepStart) -> None:
        self._step_began = time.monotonic()

    def on_update_skipped(self, event: events.UpdateSkipped) -> None:
        self._spend("skipped steps", self._step_began)
        self._write(event.run, "skip", reason=event.reason)

    def on_step_end(self, event: events.StepEnd) -> None:
        if not event.skipped:
            self._spend("training", self._step_began)
        if self._last_line is not None and time.monotonic() - self._last_line > self.heartbeat:
            self._write(event.run, "alive")

    def on_phase_start(self, event: events.PhaseStart) -> None:
        if event.name in _BETWEEN_STEPS and self._last_line is not None:
            self._write(event.run, "alive")  # so that no line's steps straddle a checkpoint
            self._began = time.monotonic()

    def on_phase_end(self, event: events.PhaseEnd) -> None:
        if event.name in _BETWEEN_STEPS:
            self._spend(event.name, self._began)

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        self._write(event.run, "save", saved_step=event.step)

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        if self._last_line is not None:
            rollback = event.run.rollbacks[-1]
            self._write(event.run, "rollback", from_step=rollback.from_step, reason=rollback.reason)

    def on_train_end(self, event: events.TrainEnd) -> None:
        self._write(event.run, "end", state=event.state, reason=event.reason)
        self._last_line = None

    def _spend(self, use: str, since: float) -> None:
        self._seconds[use] = self._seconds.get(use, 0) + time.monotonic() - since

    def _write(self, run: Run, what: str, **fields: Any) -> None:
        if self._last_line is None:  # on another rank, or before the start
            return
        now, seconds = time.monotonic(), self._seconds
        seconds["other"] = max(0, now - self._last_line - sum(seconds.values()))
        if "reason" in fields:
            fields["reason"] = masked(str(fields["reason"]))
        line = {"time": round(time.time(), 3), "event": what, "step": run.progress.step, **fields}
        line["seconds"] = {use: round(value, 4) for use, value in seconds.items()}
        self._last_line = now
        self._seconds = {}
        try:
            with open_to_append(run.directory / "history.jsonl") as file:
                if what == "start" and file.tell():  # a kill may have torn the last line
                    file.seek(-1, 2)
                    if file.read(1) != b"\n":
                        file.write(b"\n")
                file.write(f"{json.dumps(line)}\n".encode())
        except OSError as error:
            _log.warning("Cannot write history.jsonl (%s). It ends here.", error)
            self._last_line = None
