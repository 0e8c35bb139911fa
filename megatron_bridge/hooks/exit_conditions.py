"""A hook that stops a job early: on a time limit or a stop file."""

import logging
import math
import os
import re
import subprocess
import time
from pathlib import Path

from megatron_bridge.config.units import PositiveCount, Seconds
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run

_log = logging.getLogger(__name__)


class ExitConditions(Hook):
    """Save and stop after a time, at a step interval, on a stop file, or before SLURM's limit."""

    needs_every_step = True

    duration: Seconds | None = None
    """Stop as `interrupted` before this job has run this long, counted from `Setup`."""
    interval: PositiveCount | None = None
    """Stop as `interrupted` at each multiple of this many steps."""
    stop_file: Path | None = None
    """Stop the run whenever this file exists. By default it is `STOP` in the run's folder."""
    slurm_margin: Seconds | None = None
    """Stop as `interrupted` this long before SLURM's time limit. By default it is a tenth of the
    job's time, up to five minutes."""
    save: bool = True
    """Save a checkpoint on stopping, even if the `checkpoint` hook is off."""

    _deadlines: dict[str, float] = {}  # noqa: RUF012
    _step_began: float = 0.0

    def slurm_seconds_left(self) -> float:
        """The seconds until the job's time limit. Infinite outside SLURM, or without a limit."""
        if os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():  # SLURM 23.02 and later
            return int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
        if (job := os.environ.get("SLURM_JOB_ID")) is None:
            return math.inf
        try:
            command = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        except (OSError, subprocess.SubprocessError) as error:
            _log.warning(
                "Cannot learn SLURM's time limit (%s). Set exit_conditions.duration.", error
            )
            return math.inf
        left = re.match(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", answer.stdout.strip())
        if left is None:
            return math.inf
        days, hours, minutes, seconds = map(int, left.groups("0"))
        return 86400 * days + 3600 * hours + 60 * minutes + seconds

    def on_setup(self, event: events.Setup) -> None:
        self._deadlines = {}
        if not event.run.ranks.is_main:
            return
        now = time.monotonic()
        if self.duration is not None:
            self._deadlines[f"this job's {self.duration:g} s are up"] = now + self.duration
        left = self.slurm_seconds_left()
        margin = self.slurm_margin or min(300.0, left / 10)
        self._deadlines["SLURM's time limit is near"] = now + left - margin

    def on_train_start(self, event: events.TrainStart) -> None:
        self._look_for_stop_file(event.run)

    def on_step_start(self, event: events.StepStart) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, event: events.StepEnd) -> None:
        run = event.run
        self._look_for_stop_file(run)
        if self.interval and event.step % self.interval == 0 and run.ranks.is_main:
            self._stop(run, f"step {event.step} is a multiple of {self.interval}", requeue=True)
        next_step_ends = 2 * time.monotonic() - self._step_began
        for reason, deadline in self._deadlines.items():
            if next_step_ends > deadline:
                self._stop(run, reason, requeue=True)

    def _look_for_stop_file(self, run: Run) -> None:
        if not run.ranks.is_main:
            return
        path = self.stop_file or f"{run.recipe.run_dir}/STOP"  # pathlib takes several times as long
        if os.access(path, os.F_OK):
            self._stop(run, f"{path} exists; remove it to go on", requeue=False)

    def _stop(self, run: Run, reason: str, requeue: bool) -> None:
        run.request_stop(reason, requeue=requeue)
        if self.save:
            run.request_save(background=False)
