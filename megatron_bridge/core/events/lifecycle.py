"""Events that occur once in a job, or between its steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import ValidationError

from megatron_bridge.config.options import explain
from megatron_bridge.core.events.base import Event
from megatron_bridge.core.precision import DType, Precision
from megatron_bridge.errors import RecipeError
from megatron_bridge.storage.locations import Location

if TYPE_CHECKING:
    from torch.nn import Module

    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.core.run import State


class EditableModel(Protocol):
    """The model operations behind the methods of `ModelBuilt`, which document them."""

    def freeze(self, pattern: str) -> None: ...

    def freeze_base(self) -> None: ...

    def train(self, pattern: str) -> None: ...

    def patch(
        self,
        patterns: tuple[str, ...],
        build: Callable[[Module], Module],
        seed: int,
        uses_all_parameters: bool,
    ) -> None: ...

    def all_or_nothing(self) -> AbstractContextManager[None]: ...

    def linear_layers(self) -> list[str]: ...


@dataclass(frozen=True, kw_only=True)
class Setup(Event):
    """The process groups are initialised, and the model is not built yet."""

    _set_precision: Callable[[Precision], None] = field(repr=False)

    def set_precision(self, dtype: DType, **options: Any) -> None:
        """Make all ranks compute in `dtype`, with fp32 master weights and optimizer state.

        The keywords are the other fields of `Precision`: loss scaling, FP8 and FP4.
        """
        try:
            self._set_precision(Precision.model_validate({"dtype": dtype, **options}))
        except ValidationError as error:
            raise RecipeError(*explain(error, Precision)) from None


@dataclass(frozen=True, kw_only=True)
class ModelBuilt(Event):
    """The model is built and its weights are initialised. The optimizer does not exist yet."""

    _model: EditableModel = field(repr=False)

    def freeze(self, pattern: str) -> None:
        """Freeze the parameters that match a glob, on every rank that holds them."""
        self._model.freeze(pattern)

    def freeze_base(self) -> None:
        """Freeze the base model: all parameters that no patch added. Call it on every rank."""
        self._model.freeze_base()

    def train(self, pattern: str) -> None:
        """Keep the parameters that match a glob trainable, overriding every freeze."""
        self._model.train(pattern)

    def patch(
        self,
        name: str | Sequence[str],
        build: Callable[[Module], Module],
        *,
        uses_all_parameters: bool = False,
    ) -> None:
        """Replace each module that matches the glob `name`, or any of several, by `build(module)`.

        Call it on every rank. `build` may change the module and return it. Its random seed depends
        on the run's seed and the module's name, so new parameters start the same in every layout.
        `uses_all_parameters` promises that every parameter gets a gradient from every microbatch,
        which lets the gradient reduce-scatter overlap the backward pass.
        """
        patterns = (name,) if isinstance(name, str) else tuple(name)
        self._model.patch(patterns, build, self.run.recipe.seed, uses_all_parameters)

    def linear_layers(self) -> list[str]:
        """The names of the linear layers in the unpatched model's layers. Call it on every rank."""
        return self._model.linear_layers()

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """A context that undoes its patches on an exception. Writes to tensors are not undone."""
        return self._model.all_or_nothing()


@dataclass(frozen=True, kw_only=True)
class TrainStart(Event):
    """The model, optimizer and data are ready, and any checkpoint has been loaded."""

    resumed: bool
    """Whether the run goes on from a checkpoint: one of its own, or its trunk's. In the first job
    of a branch, `run.checkpoints` is empty."""


@dataclass(frozen=True, kw_only=True)
class EpochStart(Event):
    """An epoch begins. An epoch is as many samples as the training data holds."""

    epoch: int
    """The epoch's index, counted from 0."""


@dataclass(frozen=True, kw_only=True)
class EpochEnd(Event):
    """An epoch is complete."""

    closing = True
    epoch: int
    """The epoch's index, counted from 0."""


@dataclass(frozen=True, kw_only=True)
class LastStep(Event):
    """The ranks have agreed that the run ends at this step. Requests made here still execute.

    It comes again if a hook then stops for good a run that was only being interrupted.
    """

    step: int
    """The step at which the run ends."""
    state: State
    """`finished`, `stopped` or `interrupted`."""
    reason: str
    """Why the run ends, as text."""


@dataclass(frozen=True, kw_only=True)
class EvalStart(Event):
    """The evaluation of a split begins. It covers every requested set of weights, such as an EMA.

    Until just before `EvalEnd`, logged metrics get the split's prefix: `val/`, `test/` or
    `train_eval/`.
    """

    split: Split
    """`train`, `valid` or `test`."""
    samples: int
    """The number of samples to evaluate."""


@dataclass(frozen=True, kw_only=True)
class EvalEnd(Event):
    """The evaluation of a split is over."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    metrics: Mapping[str, float]
    """The results, named as in `metrics.jsonl`, such as `val/loss`."""
    due_to_stop: bool = False
    """Whether it ran only because the run stops here early. An unbroken run lacks it, so a hook
    should not let it change the state that it saves."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint is committed. After an asynchronous save, that is some steps later."""

    path: Location
    """The checkpoint's folder. With `remote_dir` it is a `RemotePath`."""
    step: int
    """The step after which the checkpoint was taken."""


@dataclass(frozen=True, kw_only=True)
class CheckpointLoaded(Event):
    """A resume, a branch or a rollback has loaded a checkpoint, including the hooks' state."""

    path: Location
    """The checkpoint's folder."""
    step: int
    """The step after which the checkpoint was taken."""


@dataclass(frozen=True, kw_only=True)
class LoopEnd(Event):
    """The last evaluation, save and export are done. This is the last chance to `gather`.

    It is not emitted after an error.
    """

    closing = True


@dataclass(frozen=True, kw_only=True)
class Failure(Event):
    """An exception was raised on this rank. Other ranks may have exited, so use no collective."""

    closing = True
    error: BaseException
    """The exception."""


@dataclass(frozen=True, kw_only=True)
class TrainEnd(Event):
    """The job is over. It follows every `Setup`, even after an error or with nothing to train.

    Other ranks may have exited, so use no collective.
    """

    closing = True
    state: State
    """`finished`, `stopped`, `interrupted` or `failed`."""
    reason: str
    """Why the job ended, as text."""
