"""What the optimizer, the model and the data put into a checkpoint: tensor keys and records.

These are part of the checkpoint format, and must not change.
"""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict

from megatron_bridge.core.parameter_state import Initial

WEIGHTS, SCALING = "weights/", "scaling/"


def moment_key(moment: str, name: str) -> str:
    return f"optimizer/{moment}/{name}"


def state_key(state: str, name: str) -> str:
    return f"states/{state}/{name}"


def stored_weights(keys: Iterable[str]) -> set[str]:
    """The names of the parameters and buffers in a checkpoint."""
    return {key.removeprefix(WEIGHTS) for key in keys if key.startswith(WEIGHTS)}


def stored_moments(keys: Iterable[str]) -> set[str]:
    """The names of the parameters that have optimizer state in a checkpoint."""
    return {key.split("/", 2)[2] for key in keys if key.startswith("optimizer/")}


class StoredRecord(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class StoredState(StoredRecord):
    """The arguments of a `run.parameter_state`, and the hook that created it."""

    owner: str | None
    initial: Initial
    on_host: bool


class StoredOptimizer(StoredRecord):
    updated_samples: int
    """The samples in the steps whose update was applied: the position in the LR schedule."""
    late_starts: dict[str, int]
    """For a parameter that a resume unfroze, the number of updates before it was unfrozen."""
    loss_scaler: dict[str, float] | None


class StoredFeed(StoredRecord):
    """The run's position in its data."""

    position: int
    source_samples: tuple[int, ...]
    """The samples drawn from each source so far, by which a change of blend weights is noticed."""
    streams: dict[int, Any]
