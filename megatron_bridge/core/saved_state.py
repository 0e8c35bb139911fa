"""What the optimizer, the model and the data put into a checkpoint: tensor keys and records.

These are part of the checkpoint format, and must not change.
"""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from megatron_bridge.config.sections.optimizer import ADAMW
from megatron_bridge.core.parameter_state import Initial
from megatron_bridge.core.sample_lengths import EarlierLengths

WEIGHTS, SCALING = "weights/", "scaling/"

RateSetting = Literal["lr_scale", "weight_decay"]


def moment_key(moment: str, name: str) -> str:
    return f"optimizer/{moment}/{name}"


def optimizer_state_key(matrix: str) -> str:
    """Of the JSON that describes a matrix's state. Its tensors' keys add `/0`, `/1` and so on."""
    return f"optimizer_state/{matrix}"


def state_key(state: str, name: str) -> str:
    return f"states/{state}/{name}"


def stored_weights(keys: Iterable[str]) -> set[str]:
    """The names of the parameters and buffers in a checkpoint."""
    return {key.removeprefix(WEIGHTS) for key in keys if key.startswith(WEIGHTS)}


class StoredRecord(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class StoredState(StoredRecord):
    """The arguments of a `run.parameter_state`, and the hook that created it."""

    owner: str | None
    initial: Initial
    on_host: bool


class StoredRate(StoredRecord):
    """A `run.request_lr_scale` or `run.request_weight_decay` that is in force."""

    hook: str | None
    setting: RateSetting
    match: str | None
    value: float


class StoredOptimizer(StoredRecord):
    updated_samples: int
    """The samples in the steps whose update was applied: the position in the LR schedule."""
    late_starts: dict[str, int]
    """For a parameter that a resume unfroze, the number of updates before it was unfrozen."""
    loss_scaler: dict[str, float] | None
    classes: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """The parameters of each optimizer class, unless AdamW's moments are all the state."""
    rates: tuple[StoredRate, ...] = ()
    earlier_lengths: EarlierLengths = ()
    """In a branch, where in `updated_samples` the tokens of a sample have changed."""

    def labels(self, keys: Iterable[str]) -> dict[str, str]:
        """The optimizer class of each parameter that has been updated. `keys` are the index's."""
        if self.classes:
            return {name: label for label, names in self.classes.items() for name in names}
        return {key.split("/", 2)[2]: ADAMW for key in keys if key.startswith("optimizer/")}


class StoredBlend(StoredRecord):
    """Where the sources stand at one position of the order. A source is named by its key."""

    position: int
    samples: dict[int, int]
    owed: dict[int, float] = Field(default_factory=dict)
    """By what fraction of a sample each source is behind its exact share."""
    requested: dict[int, float] | None = None
    """The weights of a `run.request_blend` that is in force."""


class StoredOrder(StoredRecord):
    """How the order departs from the recipe's, after the run's first `samples` samples."""

    samples: int = 0
    skipped: int = 0
    """The total of every `run.request_skip_data` so far."""
    blend: StoredBlend | None = None
    """The point from which the blend is computed, if that is not the start of the run."""


class StoredBranch(StoredRecord):
    """The state of the data where a run branched off its trunk."""

    step: int
    samples: int
    skipped: tuple[tuple[int, int], ...]
    """The ranges of positions that the trunk's rollbacks skip."""
    streams: dict[int, Any]
    """By the sources' keys."""


class StoredFeed(StoredRecord):
    """The run's position in its data. The first release wrote only the first three fields."""

    position: int
    source_samples: tuple[int, ...]
    """The samples drawn from each source so far, by which a change of blend weights is noticed."""
    streams: dict[int, Any]
    shuffles: tuple[tuple[int, int], ...] = ()
    """Each source's key and seed, unless they follow from its index in the recipe."""
    recipe_shares: dict[int, float] | None = None
    """The shares that the recipe gives the sources at `position`, by key."""
    blend: StoredBlend | None = None
    """At `position`, for a branch to go on from."""
    order: StoredOrder = Field(default_factory=StoredOrder)
    earlier_orders: tuple[str, ...] = ()
    """The latest values of `order`, oldest first, to show past steps. JSON, parsed only then."""
    branch: StoredBranch | None = None
