"""The messages between the benchmark's main process and a contender's process."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from peers import Peer
from workloads import Workload

CHECKED_STEPS = 3
"""The first steps, whose losses and gradient norms are compared. They are not timed."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    folder: Path
    device: str
    onednn: bool
    overrides: tuple[str, ...] = ()
    shares_weights: bool = False
    """Whether our trainer writes its initial weights into the folder, for the peers."""
    peer: Peer | None = None
    """The other trainer to run, or None for ours."""
    batches: tuple = ()
    """For a peer: our trainer's microbatches in each of the checked steps."""


class Step(NamedTuple):
    seconds: float
    loss: float
    norm: float
    peak_bytes: int
    batches: list
