"""Checkpoints and rollbacks as a hook sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.core.progress import Progress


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
