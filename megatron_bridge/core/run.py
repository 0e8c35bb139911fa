"""`Run`: what a hook can read and request, as `event.run`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.core.batch import Batch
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
TextOrTokens = str | Sequence[int]
Prompt = TextOrTokens | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Ranks:
    """This process's rank, and the group's size, along each kind of parallelism."""

    rank: int
    """The global rank, from 0."""
    world_size: int
    """The number of ranks in the job."""
    local_rank: int
    """The rank within its node."""
    dp_rank: int
    """The data-parallel rank."""
    dp_size: int
    """The number of data-parallel replicas, which split each global batch."""
    tp_rank: int
    """The tensor-parallel rank. These ranks see the same batches and losses."""
    tp_size: int
    """The number of ranks that split each layer's weights."""
    pp_rank: int
    """The pipeline stage."""
    pp_size: int
    """The number of pipeline stages."""
    vpp_size: int
    """The number of model chunks (virtual pipeline stages) on each stage."""
    cp_rank: int = 0
    """The context-parallel rank. These ranks see the same batches and losses."""
    cp_size: int = 1
    """The number of ranks that split each sequence."""
    ep_rank: int = 0
    """The expert-parallel rank."""
    ep_size: int = 1
    """The number of ranks that split a layer's experts, taken from the CP and DP ranks."""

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
    """Increases as an evaluation, query or export goes on, so a watchdog can tell a hang."""


class TrainingPass(Protocol):
    """One microbatch on its way through this rank's layers, for a module with an auxiliary loss.

    Only the trainer implements it, so a release may give it more members.
    """

    @property
    def batch(self) -> Batch:
        """The microbatch, with whole sequences and with the edits that hooks made."""

    def local_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Slice `[samples, seq_length, ...]` to this rank's `[tokens, samples, ...]`.

        The result matches the rank's residual stream under context and sequence parallelism.
        """

    def sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        """All-reduce over the ranks that hold slices of the same sequences, without a gradient."""

    def add_loss(
        self, name: str, activation: torch.Tensor, loss: torch.Tensor, weight: float = 1.0
    ) -> torch.Tensor:
        """Train on `weight * loss` as well, and return a tensor to use in place of `activation`.

        `loss` is a scalar, summed over this rank's tokens. The trainer divides it by the number of
        trained tokens in the global batch, and logs the mean over the calls as `name`. It is not
        part of the metric `loss`.
        """


class Run(Protocol):
    """What `event.run` offers. Only `gather` and `compare_replicas` wait for other ranks.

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
        """The id of this launch of the run, the same on all ranks."""

    @property
    def device(self) -> torch.device:
        """This rank's device."""

    @property
    def ranks(self) -> Ranks:
        """This process's rank along each kind of parallelism."""

    @property
    def progress(self) -> Progress:
        """The counts of steps, samples and tokens, including the current step."""

    @property
    def activity(self) -> Activity:
        """The phase, hook and event that this rank is in."""

    @property
    def hooks(self) -> Mapping[str, Hook]:
        """This rank's hooks by name, in the order in which they run."""

    @property
    def split_sizes(self) -> Mapping[Split, int | None]:
        """The number of samples in each split, or None for a split with a streaming source."""

    @property
    def trains_on_chats(self) -> bool:
        """Whether every training source is written with a chat template, as in SFT and DPO."""

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The full shape of every parameter, whichever rank holds it. From `ModelBuilt` on."""

    @property
    def trained_names(self) -> tuple[str, ...]:
        """The names of the parameters that are not frozen. Final from `TrainStart` on."""

    @property
    def precision(self) -> Precision:
        """The precision that a hook chose with `Setup.set_precision`. From `ModelBuilt` on."""

    @property
    def dtype(self) -> torch.dtype:
        """The type of the model's weights and activations. From `ModelBuilt` on."""

    @property
    def training_pass(self) -> TrainingPass | None:
        """The current microbatch's pass, for a module's auxiliary loss. None in an evaluation."""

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
        """Access to Megatron-Core's own objects. Unstable: it may change in any release."""

    def sources(self, split: Split = "train") -> tuple[Source, ...]:
        """The data sources of a split. `batch.source_ids` are indices into this tuple."""

    def parameters(self, pattern: str = "*") -> dict[str, torch.nn.Parameter]:
        """This rank's slices of the parameters whose names match a glob. From `ModelBuilt` on.

        Names do not depend on the layout. A pattern that matches nothing on any rank is an error.
        """

    def weight_squares(self, pattern: str = "*") -> dict[str, torch.Tensor]:
        """This rank's part of the sum of squares of each parameter that matches a glob.

        Each element is counted on exactly one rank, using the master weights if it is trained. On
        every rank, log the value with `reduce="sum"`, or its square root with `reduce="norm"`.
        The values stay on the device.
        """

    def gradient_shards(
        self, pattern: str = "*", *, unscale: bool = True
    ) -> dict[str, torch.Tensor]:
        """This rank's flat shards of the reduced, unscaled gradients, to read in `GradientsReady`.

        Over all ranks each element appears once, so log a sum over them with `reduce="sum"`.
        Unscaling may copy the gradients. With `unscale=False` they may be off by a positive factor.
        """

    def weight_checksums(self, pattern: str = "*") -> dict[tuple[str, tuple[int, ...]], int]:
        """A checksum for each block of this rank's weights, by parameter name and offset.

        Ranks that have the same key hold replicas, and must have the same checksum.
        """

    def compare_replicas(self) -> None:
        """Fail if the ranks' replicas of a weight differ. A collective, which every save makes too.

        The error names the hooks that held that weight. From `TrainStart` on.
        """

    def parameter_state(
        self, name: str, *, initial: Initial = "zeros", on_host: bool = False
    ) -> ParameterState:
        """An fp32 value for each trained weight, which is saved and resharded with the run.

        The first call creates it, and later calls return it. Call it on every rank, from
        `TrainStart` on. `request_eval(weights=name)` evaluates it in place of the weights.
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

    def log_text(self, name: str, text: str) -> None:
        """Add a text to this step's `MetricsReady.texts`, from any ranks.

        Equal texts of one name count once, and different ones are joined by line breaks.
        """

    def emit(self, event: type[Event], /, **fields: Any) -> None:
        """Send an event of your own to this rank's hooks. Without subscribers it is not built."""

    def around_hooks(self, context: Callable[[str], AbstractContextManager[Any]]) -> None:
        """From the next event on, each other hook handles its events inside `context(its name)`."""

    def around_passes(self, context: PassContext) -> AbstractContextManager[None]:
        """A context manager. Inside it, each forward and backward pass runs within `context`.

        `context` gets `"forward"` or `"backward"`, the microbatch and the chunk. Unlike a handler
        for those events, this costs nothing at other times. From `TrainStart` on.
        """

    def request_eval(
        self, *, split: Split = "valid", samples: int | None = None, weights: str | None = None
    ) -> None:
        """Have all ranks evaluate when this step ends: on `samples` samples, or the whole split.

        `weights` names a parameter state to use in place of the live weights.
        """

    def request_scores(
        self,
        name: str,
        pairs: Iterable[tuple[TextOrTokens, TextOrTokens]],
        *,
        weights: str = "live",
    ) -> None:
        """Have all ranks score `(context, continuation)` pairs when this step ends.

        Each side is text, which is tokenised as by lm-evaluation-harness, or token ids. `weights`
        is `live` or a parameter state. The answer is `ScoresReady`. From `TrainStart` on.
        """

    def request_generation(
        self,
        name: str,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        weights: str = "live",
    ) -> None:
        """Have all ranks continue prompts when this step ends: text, chat messages or token ids.

        A `temperature` of 0 is greedy decoding. `weights` is `live` or a parameter state. The
        answer is `GenerationReady`. From `TrainStart` on.
        """

    def request_save(self, *, tag: str | None = None, background: bool = True) -> None:
        """Have all ranks save when this step ends. A tagged checkpoint is never pruned."""

    def request_lr_scale(self, factor: float, match: str = "*") -> None:
        """From the next step on, multiply the learning rate of the parameters that match a glob.

        It replaces this hook's earlier factor for the same pattern. All other factors multiply.
        They are saved with the run, and shown in the metrics `lr` and `lr/<pattern>`.
        """

    def request_weight_decay(self, value: float, match: str | None = None) -> None:
        """From the next step on, use this weight decay. It is saved with the run.

        Without `match` it replaces `optimizer.weight_decay`, which spares norms and biases. With a
        glob it applies to every match. Two hooks may not give one parameter different values.
        """

    def request_blend(self, weights: Mapping[str, float]) -> None:
        """From the next step on, blend the training sources by these weights, given by name.

        A source that is not named gets 0. The weights hold until the next request, or the next
        change in the recipe's schedule. They are saved with the run, and a rollback undoes them.
        Like other requests, it is deferred by a step in a `MetricsReady` with no evaluation.
        """

    def request_skip_data(self, samples: int) -> None:
        """Have the next step begin this many samples further on in the order of the data.

        They do not count in `progress`. Of several requests in a step, the largest counts. It is
        timed, saved and undone like `request_blend`.
        """

    def expect_saves(self) -> None:
        """Announce async saves, so that their buffers are allocated before the first one."""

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

        The options are those of `export_checkpoint`, and are checked at once. Call it from
        `TrainStart` on. It replaces this run's earlier export at `path`, if that is unmodified.
        """

    def request_rollback(
        self, reason: str, *, skip_data: bool = True, before: int | None = None
    ) -> None:
        """Have all ranks load the newest checkpoint before step `before` (by default, this step).

        If there is none, they load the oldest checkpoint, and without any the run stops. Those that
        are `due_to_stop` do not count. With `skip_data`, the samples consumed since that checkpoint
        are not trained on again.
        """

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank. A collective, and a slow one: call it on all ranks."""

    def abort(self, reason: str) -> NoReturn:
        """End this process at once as failed. Any thread may call it when the loop is stuck."""

    def request_stop(self, reason: str, *, requeue: bool = False) -> None:
        """Have all ranks stop when this step ends. With `requeue` the run counts as interrupted."""
