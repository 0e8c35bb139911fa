"""The data passed to a tracker. None of it refers to the live run, so a thread may keep it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Axis = Literal["samples", "tokens"]


@dataclass(frozen=True, kw_only=True)
class Position:
    """A position in the run, on each x-axis that a plot may have."""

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
    """The Unix time, in seconds."""
    metrics: Mapping[str, float]
    """The values by metric name."""

    def by(self, axis: Axis) -> dict[str, float]:
        """The metrics, renamed to `by_<axis>/<name>` for plotting against `axis`."""
        return {f"by_{axis}/{name}": value for name, value in self.metrics.items()}


@dataclass(frozen=True, kw_only=True)
class TrackedRun:
    """What a tracker needs to find or create its run."""

    id: str
    """The run's id, which is the same in every job of the run and in every tracker."""
    name: str
    """The run's display name."""
    directory: Path
    """The run's folder."""
    settings: Mapping[str, Any]
    """The recipe, by dotted keys and without its secrets."""
    resumed_at: Position | None
    """The position from which this job resumed, or None in a new run or a new branch."""
