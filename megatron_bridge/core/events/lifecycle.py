"""Events that come once in a job, or between its steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pydantic import ValidationError

from megatron_bridge.config.options import explain
from megatron_bridge.core.events.base import Event
from megatron_bridge.core.precision import DType, Precision
from megatron_bridge.errors import RecipeError

if TYPE_CHECKING:
    from torch.nn import Module

    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.core.run import State


class EditableModel(Protocol):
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class TrainStart(Event):
    """Everything is built and restored."""

    resumed: bool
    """Whether the run goes on from a checkpoint of its own."""


@dataclass(frozen=True, kw_only=True)
class EpochStart(Event):
    """An epoch begins: as many samples as the data holds."""

    epoch: int
    """Counted from 0."""


@dataclass(frozen=True, kw_only=True)
class EpochEnd(Event):
    """As many samples as the data holds have been consumed once more."""

    closing = True
    epoch: int
    """Counted from 0."""


@dataclass(frozen=True, kw_only=True)
class LastStep(Event):
    """The ranks have agreed that the run ends at this step. Requests made here are still met."""

    step: int
    """The step at which it ends."""
    state: State
    """`finished`, `stopped` or `interrupted`."""
    reason: str
    """Why, in words."""


@dataclass(frozen=True, kw_only=True)
class EvalStart(Event):
    """The evaluation of a split begins, with all the weights that were asked for.

    Until just before `EvalEnd`, logged names get its prefix: `val/`, `test/` or `train_eval/`.
    """

    split: Split
    """`train`, `valid` or `test`."""
    samples: int
    """How many samples it covers."""


@dataclass(frozen=True, kw_only=True)
class EvalEnd(Event):
    """The evaluation of a split is over."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    metrics: Mapping[str, float]
    """Its results, named as in `metrics.jsonl`: `val/loss`."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    """A checkpoint is committed. After a save in the background, that is some steps later."""

    path: Path
    """Its folder."""
    step: int
    """The step that it holds."""


@dataclass(frozen=True, kw_only=True)
class CheckpointLoaded(Event):
    """The run, with every hook's state, is back at a checkpoint: by a resume or a rollback."""

    path: Path
    """Its folder."""
    step: int
    """The step that it holds."""


@dataclass(frozen=True, kw_only=True)
class LoopEnd(Event):
    """The last evaluation, save and export are done: the last chance to `gather`.

    It does not come after an error.
    """

    closing = True


@dataclass(frozen=True, kw_only=True)
class Failure(Event):
    """This rank met an error. Other ranks may be gone: use no collective."""

    closing = True
    error: BaseException
    """What was raised."""


@dataclass(frozen=True, kw_only=True)
class TrainEnd(Event):
    """Whatever began with `Setup` is over: also after an error, or with nothing to train.

    Other ranks may be gone: use no collective.
    """

    closing = True
    state: State
    """`finished`, `stopped`, `interrupted` or `failed`."""
    reason: str
    """Why, in words."""
