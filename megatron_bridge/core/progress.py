"""How far a run has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from megatron_bridge.config.units import Interval


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run has come, the same on every rank. A step counts once its batch is drawn."""

    step: int = 0
    """The number of the step under way, or of the last one."""
    updates: int = 0
    """The steps whose update was applied."""
    samples: int = 0
    """Consumed so far, also by skipped updates."""
    tokens: int = 0
    """Consumed so far, also by skipped updates."""
    seconds: float = 0.0
    """Training time by the main rank's clock, as agreed before this step began."""
    epoch_size: int | None
    """The samples in an epoch. With a stream it is None, and the first epoch never ends."""
    total_steps: int
    """What `step` will be at the end of the run."""
    total_samples: int
    """What `samples` will be at the end of the run."""

    @property
    def epoch(self) -> int:
        """How many epochs are complete, which is also the number of the one under way."""
        return self.samples // self.epoch_size if self.epoch_size else 0

    @property
    def is_between_epochs(self) -> bool:
        """Whether the next sample is the first of an epoch."""
        return self.samples == self.epoch * (self.epoch_size or 0)

    @property
    def fraction(self) -> float:
        """The share of the run's samples that is consumed."""
        return self.samples / self.total_samples

    def intervals(self, interval: Interval) -> int:
        """How many whole intervals have passed."""
        if interval.unit == "epochs":
            size = self.epoch_size
            return self.samples // (Fraction(str(interval.amount)) * size) if size else 0
        passed = self.step if interval.unit == "steps" else getattr(self, interval.unit)
        return int(passed // interval.amount)


@dataclass(frozen=True, kw_only=True)
class SavedCheckpoint:
    """One of a run's committed checkpoints."""

    path: Path
    """Its folder."""
    progress: Progress
    """How far the run had come."""
    tags: tuple[str, ...]
    """What was given to `request_save`."""
    metrics: Mapping[str, float]
    """The finite metrics of its step."""

    @property
    def step(self) -> int:
        """The step that it holds."""
        return self.progress.step


@dataclass(frozen=True, kw_only=True)
class Rollback:
    """A return of the run to an earlier checkpoint."""

    from_step: int
    """The step at whose end it was made."""
    to_step: int
    """The checkpoint's step."""
    reason: str
    """What was given to `request_rollback`."""
    skipped: tuple[int, int]
    """The range of positions in the data order that the run leaves out since then."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """One source of a split's samples."""

    name: str
    """As in the metrics."""
    size: int | None
    """In samples. A stream's is None."""
    samples: int = 0
    """How many it has given to training, with those that rollbacks skipped."""
    epochs: float = 0.0
    """How often training has been through it. For a stream, only whole passes count."""
