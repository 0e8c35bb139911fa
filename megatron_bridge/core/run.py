"""The run as a hook sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.core.events import Event
    from megatron_bridge.core.hook import Hook
    from megatron_bridge.core.parameter_state import Initial, ParameterState
    from megatron_bridge.core.precision import DType, Precision
    from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint, Source

T = TypeVar("T")
Reduction = Literal["mean", "sum", "max", "min", "rms", "norm"]
ExportFormat = Literal["huggingface", "peft", "megatron"]
PassContext = Callable[[Literal["forward", "backward"], int, int], AbstractContextManager[Any]]
State = Literal["running", "finished", "failed", "stopped", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """This rank's place in the job: on each axis, its index and the axis's size."""

    rank: int
    """Among all the job's ranks, from 0."""
    world_size: int
    """How many ranks the job has."""
    local_rank: int
    """Among the ranks of its machine."""
    dp_rank: int
    """Which data-parallel replica it belongs to."""
    dp_size: int
    """How many replicas share out each global batch."""
    tp_rank: int
    """Its place among the tensor-parallel ranks, which see the same batches and losses."""
    tp_size: int
    """How many ranks share each layer's weights."""
    pp_rank: int
    """Its stage of the pipeline."""
    pp_size: int
    """How many stages the pipeline has."""
    vpp_size: int
    """How many chunks of the model each stage holds."""
    cp_rank: int = 0
    """Its place among the context-parallel ranks, which see the same batches and losses."""
    cp_size: int = 1
    """How many ranks share each row's tokens."""
    ep_rank: int = 0
    """Its place among the ranks that share a layer's experts."""
    ep_size: int = 1
    """How many those are. They lie along the context- and data-parallel ranks."""

    @property
    def is_main(self) -> bool:
        """Whether it is rank 0."""
        return self.rank == 0


@dataclass(slots=True, kw_only=True)
class Activity:
    """What this rank is doing right now. Another thread may read it."""

    phase: str | None = None
    """The innermost phase that it is in."""
    hook: str | None = None
    """The name of the hook that is running."""
    event: str | None = None
    """The name of the event that this hook is handling, such as `StepEnd`."""
    ticks: int = 0
    """Goes up while an evaluation or an export moves, by which a watchdog tells it from a hang."""


class Run(Protocol):
    """What `event.run` offers. Only `gather` waits for other ranks.

    Only the trainer implements it, so a release may give it more members.
    """

    @property
    def recipe(self) -> Recipe:
        """The run's recipe."""

    @property
    def directory(self) -> Path:
        """The run's folder."""

    @property
    def job(self) -> str:
        """Names this start of the run, the same on all its ranks."""

    @property
    def device(self) -> torch.device:
        """This rank's device."""

    @property
    def ranks(self) -> Ranks:
        """This rank's place in the job."""

    @property
    def progress(self) -> Progress:
        """How far the run has come, with the step under way."""

    @property
    def activity(self) -> Activity:
        """The phase, hook and event that this rank is in."""

    @property
    def hooks(self) -> Mapping[str, Hook]:
        """This rank's hooks by name, in the order in which they run."""

    @property
    def split_sizes(self) -> Mapping[Split, int | None]:
        """The number of samples in each split that the run has. With a stream, None."""

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every parameter of the whole model, whichever rank holds it. From `ModelBuilt` on."""

    @property
    def trained_names(self) -> tuple[str, ...]:
        """Those of `parameter_shapes` that are not frozen. Final from `TrainStart` on."""

    @property
    def precision(self) -> Precision:
        """What `Setup.set_precision` was given, on any rank. From `ModelBuilt` on."""

    @property
    def kernels(self) -> Mapping[str, str]:
        """The kernel that computes each part, such as `loss` or `attention`. From `TrainStart` on.

        A release may add parts and kernels.
        """

    @property
    def checkpoints(self) -> tuple[SavedCheckpoint, ...]:
        """The run's committed checkpoints, oldest first."""

    @property
    def rollbacks(self) -> tuple[Rollback, ...]:
        """All the rollbacks that the run has made, also in earlier jobs."""

    @property
    def engine(self) -> Any:
        """The way to Megatron's own objects. Unstable: it may change in any release."""

    def sources(self, split: Split = "train") -> tuple[Source, ...]:
        """A split's sources, which `batch.source_ids` count through."""

    def parameters(self, pattern: str = "*") -> dict[str, torch.nn.Parameter]:
        """This rank's slices of the parameters whose names match a glob. From `ModelBuilt` on.

        Names do not depend on the layout. A pattern that matches nothing on any rank is an error.
        """

    def weight_squares(self, pattern: str = "*") -> dict[str, torch.Tensor]:
        """This rank's share of the sum of squares of each whole parameter that matches a glob.

        Over all ranks each element counts once, by its master weight if it is trained. So on every
        rank, log a share as a `sum` or its root as a `norm`. The values stay on the device.
        """

    def parameter_state(
        self, name: str, *, initial: Initial = "zeros", on_host: bool = False
    ) -> ParameterState:
        """An fp32 value for each trained weight, which is saved and resharded with the run.

        The first call makes it, and later ones return it. Call it on every rank, from `TrainStart`
        on. `request_eval(weights=name)` has it stand in for the weights.
        """

    def log(
        self,
        name: str,
        value: float | torch.Tensor,
        *,
        reduce: Reduction = "mean",
        weight: float | torch.Tensor = 1.0,
    ) -> None:
        """Add a number to this step's metrics, from any ranks and any number of times.

        All the values of a name are reduced together. `weight` is a value's share in a `mean` or
        `rms`. A tensor stays on its device until the step ends.
        """

    def emit(self, event: type[Event], /, **fields: Any) -> None:
        """Send an event of your own to this rank's hooks. Without subscribers it is not built."""

    def around_hooks(self, context: Callable[[str], AbstractContextManager[Any]]) -> None:
        """From the next event on, each other hook handles its events inside `context(its name)`."""

    def around_passes(self, context: PassContext) -> AbstractContextManager[None]:
        """While the result is entered, each training pass runs inside `context`.

        That is given `"forward"` or `"backward"`, the microbatch and the chunk. Unlike subscribing
        to their events, this costs nothing at other times. From `TrainStart` on.
        """

    def request_eval(
        self, *, split: Split = "valid", samples: int | None = None, weights: str | None = None
    ) -> None:
        """Have all ranks evaluate when this step ends: on `samples` samples, or the whole split.

        `weights` names a parameter state to use in place of the live weights.
        """

    def request_save(self, *, tag: str | None = None, background: bool = True) -> None:
        """Have all ranks save when this step ends. The checkpoint hook keeps what has a tag."""

    def expect_saves(self) -> None:
        """A hint that background saves will come, so that the first need not wait for memory."""

    def request_delete(self, checkpoint: SavedCheckpoint) -> None:
        """Have one of `checkpoints` deleted when this step ends."""

    def export_at_end(
        self,
        path: Path,
        *,
        weights: str = "live",
        format: ExportFormat = "huggingface",
        dtype: DType | None = None,
        ignore_patches: bool = False,
    ) -> None:
        """Have the model exported if the run finishes or is stopped, but not if it is interrupted.

        The options are `export_checkpoint`'s. What would make that refuse is an error now, from
        `TrainStart` on. An untouched export that this run made at `path` is replaced.
        """

    def request_rollback(
        self, reason: str, *, skip_data: bool = True, before: int | None = None
    ) -> None:
        """Have all ranks go back to the newest checkpoint before the step `before`, or this one.

        Failing that it is the oldest checkpoint, and without any the run stops. With `skip_data`
        the samples since then are not trained on again.
        """

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. A collective, and a slow one: call it on all ranks."""

    def abort(self, reason: str) -> NoReturn:
        """End this process at once as failed, from any thread: for when the loop is stuck."""

    def request_stop(self, reason: str, *, requeue: bool = False) -> None:
        """Have all ranks stop when this step ends. With `requeue` the run counts as interrupted."""
