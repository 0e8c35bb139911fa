"""What a tracker is given. None of it refers to the live run, so another thread may keep it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Axis = Literal["samples", "tokens"]


@dataclass(frozen=True, kw_only=True)
class Position:
    """A point of the run, on each axis that a curve may have."""

    step: int
    """Steps so far."""
    samples: int
    """Samples so far."""
    tokens: int
    """Tokens so far."""


@dataclass(frozen=True, kw_only=True)
class Point(Position):
    """One step's metrics, which may include NaN and infinity."""

    time: float
    """In seconds since 1970."""
    metrics: Mapping[str, float]
    """By name."""

    def by(self, axis: Axis) -> dict[str, float]:
        """The metrics under the names of their curves along another axis than steps."""
        return {f"by_{axis}/{name}": value for name, value in self.metrics.items()}


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    """What a tracker must know to find or make its run."""

    id: str
    """The same in every job of the run, and in every tracker."""
    name: str
    """What to call it."""
    directory: Path
    """The run's folder."""
    settings: Mapping[str, Any]
    """The recipe, by dotted keys and without its secrets."""
    resumed_at: Position | None
    """Where this job goes on from, or None in a new run."""
