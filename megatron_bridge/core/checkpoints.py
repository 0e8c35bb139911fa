"""Checkpoints and rollbacks as a hook sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.core.progress import Progress


@dataclass(frozen=True, kw_only=True)
class SavedCheckpoint:
    path: Path
    progress: Progress
    tags: tuple[str, ...]
    metrics: Mapping[str, float]
    """The finite metrics of its step."""

    @property
    def step(self) -> int:
        return self.progress.step


@dataclass(frozen=True, kw_only=True)
class Rollback:
    from_step: int
    to_step: int
    reason: str
    skipped: tuple[int, int]
    """The range of positions in the data order that the run leaves out since then."""
