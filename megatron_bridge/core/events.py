"""The events of a run. A hook receives `StepEnd` by defining `on_step_end`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from megatron_bridge.config.errors import RecipeError
from megatron_bridge.config.options import explain
from megatron_bridge.core.patterns import matching
from megatron_bridge.core.precision import DType, Operand, Precision

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron_bridge.config.sections import Split
    from megatron_bridge.core.batch import Batch
    from megatron_bridge.core.editing import EditableModel
    from megatron_bridge.core.predictions import Predictions
    from megatron_bridge.core.run import Run, State

LIVE = "live"
"""In place of a parameter state's name: the weights themselves."""


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


@dataclass(frozen=True)
class Event:
    """The base of all events. Subclass it, as a frozen dataclass, to define your own."""

    run: Run = field(repr=False)
    """The run that it belongs to."""

    handler: ClassVar[str]
    """The name of the method that receives this event."""
    per_step: ClassVar[bool] = False
    """Whether a hook's `every` thins it."""
    closing: ClassVar[bool] = False
    """Whether hooks receive it in reverse order."""
    known_handlers: ClassVar[set[str]] = set()

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            cls.handler = f"on_{snake_case(cls.__name__)}"
            Event.known_handlers.add(cls.handler)


@dataclass(frozen=True)
class Setup(Event):
    """The ranks are connected, and the model does not exist yet."""

    _set_precision: Callable[[Precision], None] = field(repr=False)

    def set_precision(self, dtype: DType, **options: Any) -> None:
        """Have all ranks compute in `dtype`, with master weights and the optimizer in fp32.

        The keywords are the other fields of `Precision`: loss scaling, FP8 and FP4.
        """
        try:
            self._set_precision(Precision.model_validate({"dtype": dtype, **options}))
        except ValidationError as error:
            raise RecipeError(*explain(error, Precision)) from None


@dataclass(frozen=True)
class ModelBuilt(Event):
    """The weights are set, and there is no optimizer yet."""

    _model: EditableModel = field(repr=False)

    def freeze(self, pattern: str) -> None:
        """Leave the parameters that match a glob untrained, on every rank that holds them."""
        self._model.freeze(pattern)

    def freeze_base(self) -> None:
        """Freeze all that the model had before any patch. Call it on every rank."""
        self._model.freeze_base()

    def train(self, pattern: str) -> None:
        """Train the parameters that match a glob, whatever any hook freezes, before or after."""
        self._model.train(pattern)

    def patch(
        self,
        name: str | Sequence[str],
        build: Callable[[Module], Module],
        *,
        uses_all_parameters: bool = False,
    ) -> None:
        """Replace each module that matches the glob `name`, or any of several, by `build(module)`.

        Call it on every rank. `build` may return the same module, changed. Its random seed depends
        on the run's seed and the module's name, so new parameters start the same in every layout.
        `uses_all_parameters` promises that each gets a gradient from every microbatch, which lets
        the reduction of gradients overlap the backward pass.
        """
        patterns = (name,) if isinstance(name, str) else tuple(name)
        self._model.patch(patterns, build, self.run.recipe.seed, uses_all_parameters)

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """A context whose patches are undone if it raises. Values written to tensors stay."""
        return self._model.all_or_nothing()


@dataclass(frozen=True)
class TrainStart(Event):
    """Everything is built and restored."""

    resumed: bool
    """Whether the run goes on from a checkpoint of its own."""


@dataclass(frozen=True)
class EpochStart(Event):
    """An epoch begins: as many samples as the data holds."""

    epoch: int
    """Counted from 0."""


@dataclass(frozen=True)
class EpochEnd(Event):
    """As many samples as the data holds have been consumed once more."""

    closing = True
    epoch: int
    """Counted from 0."""


@dataclass(frozen=True)
class _StepEvent(Event):
    per_step = True
    step: int
    """Counted from 1."""


@dataclass(frozen=True)
class StepStart(_StepEvent):
    """A step begins."""

    sample_ids: tuple[int, ...]
    """The samples of the whole global batch, in order."""


@dataclass(frozen=True)
class _MicrobatchEvent(_StepEvent):
    microbatch: int
    """Among this rank's in this step, from 0."""
    chunk: int
    """Which of this rank's `vpp` pieces of the model, from 0."""


@dataclass(frozen=True)
class ForwardStart(_MicrobatchEvent):
    """A training microbatch is about to enter a chunk."""

    batch: Batch
    """To read or edit. Each chunk has its own copy, so make the same edit on all of them."""


@dataclass(frozen=True)
class ModuleOutput(_MicrobatchEvent):
    """A module that matches the hook's `modules` has run. Recomputation does not repeat it."""

    name: str
    """The module's, which does not depend on the layout."""
    output: Tensor
    """Detached and not to be changed. In the layers it is `[seq_length, samples, features]`."""
    sample_axis: int
    """1 in Megatron's layers. 0 in its embedding tables and, by convention, in a plain module."""
    batch: Batch
    """The microbatch."""


@dataclass(frozen=True)
class TensorQuantized(_StepEvent):
    """A linear layer in FP8 or FP4 has used a tensor, in a training microbatch.

    Recomputation does not repeat it. The tensors are detached, and are this rank's slices.
    """

    name: str
    """The linear layer's name."""
    operand: Operand
    """`input`, `weight`, or the `gradient` of the layer's output."""
    values: Tensor
    """A matrix in fp32, not to be changed. An input or a gradient has a row for each token."""
    rounded: Tensor
    """What is left of `values` in the layer's format, with the scaling undone."""
    scales: Tensor
    """The factor that took each block into the format's range, or 0 if the block became zeros."""


@dataclass(frozen=True)
class _Predictions(Event):
    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The recipe's loss at each token, by default its cross-entropy, before the mask."""
    _predictions: Predictions = field(repr=False)

    @property
    def logsumexp(self) -> Tensor:
        """Of each token's logits, `[samples, seq_length]`."""
        return self._predictions.logsumexp()

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """What the model returned, by name. The built-in ones give `hidden`."""
        return self._predictions.outputs

    def logits(self) -> Tensor:
        """All the logits, `[samples, seq_length, vocabulary]`, which training never holds.

        A collective: with tensor parallelism, call it on every rank that gets this event.
        """
        return self._predictions.logits()


@dataclass(frozen=True)
class LossComputed(_Predictions, _MicrobatchEvent):
    """A training microbatch has its losses. On the last pipeline stage only."""

    _add_loss: Callable[[str, Tensor, float], None] = field(repr=False)

    def add_loss(self, name: str, per_token: Tensor, weight: float = 1.0) -> None:
        """Add `weight * per_token` to the loss, under the mask, and log it as `loss/<name>`."""
        self._add_loss(name, per_token, weight)


@dataclass(frozen=True)
class LossReady(_MicrobatchEvent):
    """A training microbatch's loss is final. On the last pipeline stage only.

    Unlike `LossComputed`, it costs a subscriber no matrix product.
    """

    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The cross-entropy of each token, `[samples, seq_length]`, before the mask. Detached."""


@dataclass(frozen=True)
class ForwardEnd(_MicrobatchEvent):
    """A training microbatch has left a chunk."""

    closing = True
    batch: Batch
    """The microbatch."""


@dataclass(frozen=True)
class BackwardStart(_MicrobatchEvent):
    """A microbatch's backward pass through a chunk begins."""


@dataclass(frozen=True)
class BackwardEnd(_MicrobatchEvent):
    """A microbatch's backward pass through a chunk is over."""

    closing = True


@dataclass(frozen=True)
class GradientsReady(_StepEvent):
    """The gradients are reduced, unscaled and finite, and not yet clipped."""

    loss: float
    """The mean over the global batch's tokens, with any added terms."""
    grad_norm: float
    """Of the whole model's gradients."""
    _norms: Mapping[str, float] = field(repr=False)
    _skip: Callable[[str], None] = field(repr=False)

    def norms(self, pattern: str = "*") -> dict[str, float]:
        """The gradient norm of each whole parameter that matches a glob; 0 if it is frozen."""
        return {name: self._norms[name] for name in matching(pattern, self._norms, "parameter")}

    def skip(self, reason: str) -> None:
        """Have all ranks leave this update out."""
        self._skip(reason)


@dataclass(frozen=True)
class WeightsUpdated(_StepEvent):
    """The update was applied."""

    lr: float
    """The learning rate that it was made with."""


@dataclass(frozen=True)
class UpdateSkipped(_StepEvent):
    """The update was left out: the batch is consumed, but the weights, optimizer and schedule are
    as they were.
    """

    reason: str
    """What a hook gave to `skip`, or that the gradients were not finite."""


@dataclass(frozen=True)
class StepEnd(_StepEvent):
    """A step is over. The ranks agree on their requests next."""

    closing = True
    loss: float
    """The mean over the global batch's tokens, with any added terms."""
    grad_norm: float
    """Before clipping. It may be infinite or NaN, and the update is then skipped."""
    loss_scale: float
    """The factor that this step's loss was scaled by: 1 except in fp16."""
    skipped: bool
    """Whether the update was left out."""
    is_last: bool
    """Whether the step completes the recipe's duration. `LastStep` also covers a stop."""


@dataclass(frozen=True)
class LastStep(Event):
    """The ranks have agreed that the run ends at this step. Requests made here are still met."""

    step: int
    """The step at which it ends."""
    state: State
    """`finished`, `stopped` or `interrupted`."""
    reason: str
    """Why, in words."""


@dataclass(frozen=True)
class EvalStart(Event):
    """The evaluation of a split begins, with all the weights that were asked for.

    Until just before `EvalEnd`, logged names get its prefix: `val/`, `test/` or `train_eval/`.
    """

    split: Split
    """`train`, `valid` or `test`."""
    samples: int
    """How many samples it covers."""


@dataclass(frozen=True)
class EvalBatchEnd(_Predictions):
    """An evaluation microbatch has its losses. On the last pipeline stage only."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    weights: str
    """`live`, or the name of the parameter state that stands in for the weights."""


@dataclass(frozen=True)
class EvalEnd(Event):
    """The evaluation of a split is over."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    metrics: Mapping[str, float]
    """Its results, named as in `metrics.jsonl`: `val/loss`."""


@dataclass(frozen=True)
class MetricsReady(_StepEvent):
    """A step's metrics are complete. After an evaluation no `every` hides it."""

    metrics: Mapping[str, float]
    """The step's line of `metrics.jsonl`. After an evaluation outside a step it has no `loss`."""


@dataclass(frozen=True)
class CheckpointSaved(Event):
    """A checkpoint is committed. After a save in the background, that is some steps later."""

    path: Path
    """Its folder."""
    step: int
    """The step that it holds."""


@dataclass(frozen=True)
class CheckpointLoaded(Event):
    """The run, with every hook's state, is back at a checkpoint: by a resume or a rollback."""

    path: Path
    """Its folder."""
    step: int
    """The step that it holds."""


@dataclass(frozen=True)
class PhaseStart(Event):
    """A named part of the work begins."""

    per_step = True
    name: str
    """`data`, `forward_backward` (with `gradient_sync` inside), `update`, `evaluation`, `save`,
    `load`, `export` or `trace`.
    """


@dataclass(frozen=True)
class PhaseEnd(Event):
    """A named part of the work is over."""

    per_step = True
    closing = True
    name: str
    """As in its `PhaseStart`."""


@dataclass(frozen=True)
class LoopEnd(Event):
    """The last evaluation, save and export are done: the last chance to `gather`.

    It does not come after an error.
    """

    closing = True


@dataclass(frozen=True)
class Failure(Event):
    """This rank met an error. Other ranks may be gone: use no collective."""

    closing = True
    error: BaseException
    """What was raised."""


@dataclass(frozen=True)
class TrainEnd(Event):
    """Whatever began with `Setup` is over: also after an error, or with nothing to train.

    Other ranks may be gone: use no collective.
    """

    closing = True
    state: State
    """`finished`, `stopped`, `interrupted` or `failed`."""
    reason: str
    """Why, in words."""
