"""How far a run has come."""

from dataclasses import dataclass
from fractions import Fraction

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
