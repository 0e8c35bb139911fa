"""What `Trainer.fit` returns."""

from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.core.progress import Progress
from megatron_bridge.core.run import State


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, the same on every rank. A failure is raised instead."""

    state: State
    reason: str
    progress: Progress
    metrics: dict[str, float]
    """Of the last step, as in its line of `metrics.jsonl`."""
    directory: Path

    @property
    def step(self) -> int:
        return self.progress.step
