"""What `Trainer.fit` returns."""

from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.core.progress import Progress
from megatron_bridge.core.run import State

ALREADY_FINISHED = "had reached the recipe's duration already"


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, the same on every rank. A failure is raised instead."""

    state: State
    """`finished`, `stopped` or `interrupted`."""
    reason: str
    """Why, in words."""
    progress: Progress
    """How far the run has come."""
    metrics: dict[str, float]
    """Of the last step, as in its line of `metrics.jsonl`."""
    directory: Path
    """The run's folder."""

    @property
    def step(self) -> int:
        """The step at which it ended."""
        return self.progress.step


def already_finished(progress: Progress, metrics: dict[str, float], directory: Path) -> Result:
    return Result(
        state="finished",
        reason=ALREADY_FINISHED,
        progress=progress,
        metrics=metrics,
        directory=directory,
    )
