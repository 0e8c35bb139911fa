"""The records of a run's progress: its counters, checkpoints, rollbacks and data sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from megatron_bridge.config.units import Interval
from megatron_bridge.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The run's counters, equal on all ranks. A step is counted as soon as its batch is drawn."""

    step: int = 0
    """The number of the current step. Between steps, the number of the step that just ended."""
    updates: int = 0
    """The number of optimizer updates applied: the steps that were not skipped."""
    samples: int = 0
    """The samples consumed so far, including those of skipped updates."""
    tokens: int = 0
    """The tokens consumed so far, including those of skipped updates."""
    seconds: float = 0.0
    """The training time up to the start of this step, by the main rank's clock."""
    epoch_size: int | None
    """The samples per epoch. With streaming it is None, and the first epoch never ends."""
    total_steps: int
    """What `step` will be at the end of the run."""
    total_samples: int
    """What `samples` will be at the end of the run."""

    @property
    def epoch(self) -> int:
        """The number of completed epochs, which is also the index of the current epoch."""
        return self.samples // self.epoch_size if self.epoch_size else 0

    @property
    def is_between_epochs(self) -> bool:
        """Whether the next sample is the first of an epoch."""
        return self.samples % self.epoch_size == 0 if self.epoch_size else self.samples == 0

    @property
    def fraction(self) -> float:
        """The fraction of the run's samples that has been consumed."""
        return self.samples / self.total_samples

    def intervals(self, interval: Interval) -> int:
        """How many whole multiples of `interval` have passed."""
        if interval.unit == "epochs":
            size = self.epoch_size
            return self.samples // (Fraction(str(interval.amount)) * size) if size else 0
        passed = self.step if interval.unit == "steps" else getattr(self, interval.unit)
        return int(passed // interval.amount)


@dataclass(frozen=True, kw_only=True)
class SavedCheckpoint:
    """One of a run's committed checkpoints."""

    path: Location
    """The checkpoint's folder. With `remote_dir` it is a `RemotePath`."""
    progress: Progress
    """The run's counters when it was saved."""
    tags: tuple[str, ...]
    """The tags that were passed to `request_save`."""
    metrics: Mapping[str, float]
    """The metrics of its step, without NaN or infinite values."""
    due_to_stop: bool = False
    """Whether it was saved only because a job stopped there, so that an unbroken run lacks it."""

    @property
    def step(self) -> int:
        """The step after which it was saved."""
        return self.progress.step


@dataclass(frozen=True, kw_only=True)
class Rollback:
    """A rollback of the run to an earlier checkpoint."""

    from_step: int
    """The step after which the run rolled back."""
    to_step: int
    """The checkpoint's step."""
    reason: str
    """The reason that was passed to `request_rollback`."""
    skipped: tuple[int, int]
    """The range of positions in the data order that the run skips because of the rollback."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One dataset in a split's blend."""

    name: str
    """The source's name, as in the metrics."""
    size: int | None
    """The number of samples, or None for a streaming source."""
    samples: int = 0
    """The samples that training has consumed from it, including those that rollbacks skipped."""
    epochs: float = 0.0
    """The epochs that training has made over it. A streaming source counts only complete passes."""
