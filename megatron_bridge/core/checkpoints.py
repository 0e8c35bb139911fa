"""A checkpoint as a hook sees it."""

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
