"""What a tracker is given. None of it refers to the live run, so another thread may keep it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Axis = Literal["samples", "tokens"]


@dataclass(frozen=True, kw_only=True)
class Position:
    step: int
    samples: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Point(Position):
    """One step's metrics, which may include NaN and infinity."""

    time: float
    """In seconds since 1970."""
    metrics: Mapping[str, float]

    def by(self, axis: Axis) -> dict[str, float]:
        """The metrics under the names of their curves along another axis than steps."""
        return {f"by_{axis}/{name}": value for name, value in self.metrics.items()}


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    id: str
    """The same in every job of the run, and in every tracker."""
    name: str
    directory: Path
    settings: Mapping[str, Any]
    """The recipe, by dotted keys and without its secrets."""
    resumed_at: Position | None
