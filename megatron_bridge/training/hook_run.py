"""The `Run` that hooks are given."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, get_args

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.units import parse_count
from megatron_bridge.convert.export import ExportRequest
from megatron_bridge.convert.export_checks import ModelContents
from megatron_bridge.core.events import Event
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import matching
from megatron_bridge.core.parameter_state import LIVE, Initial
from megatron_bridge.core.precision import DType, Precision
from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint, Source
from megatron_bridge.core.run import Activity, ExportFormat, PassContext, Ranks, Reduction
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.ddp import ParamSlice
from megatron_bridge.engine.optim.parameter_state import ShardedState
from megatron_bridge.engine.optim.statistics import weight_squares
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.training.agreement import Delete, Evaluate, RollBack, Save, Stop

if TYPE_CHECKING:
    from megatron_bridge.training.run import Engine, RunState

T = TypeVar("T")

_LOOPS_OWN_METRICS = frozenset(
    (
        "step",
        "samples",
        "tokens",
        "batch_size",
        "loss",
        "lr",
        "grad_norm",
        "skipped",
        "tokens_per_second",
        "data_wait_seconds",
        "val/loss",
        "test/loss",
        "train_eval/loss",
    )
)


class HookRun:
    """Implements `core.run.Run`, which documents it."""

    def __init__(self, state: "RunState") -> None:
        self._state = state
        self.recipe: Recipe = state.recipe
        self.directory: Path = state.recipe.run_dir
        self.job: str = state.job
        self.device: torch.device = state.world.device
        self.ranks: Ranks = state.world.ranks
        self.engine: Engine = state.engine
        self.hooks: Mapping[str, Hook] = MappingProxyType(state.plan.hooks)
        self.split_sizes: Mapping[Split, int | None] = MappingProxyType(
            {split: state.plan.corpus.size(split) for split in state.plan.corpus.splits}
        )

    @property
    def progress(self) -> Progress:
        return self._state.progress

    @property
    def activity(self) -> Activity:
        return self._state.bus.activity

    @property
    def checkpoints(self) -> tuple[SavedCheckpoint, ...]:
        return tuple(self._state.checkpoints)

    @property
    def rollbacks(self) -> tuple[Rollback, ...]:
        return tuple(self._state.rollbacks)

    @property
    def parameter_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return MappingProxyType(self._model().shapes)

    @property
    def trained_names(self) -> tuple[str, ...]:
        return tuple(self._model().trainable_names)

    @property
    def precision(self) -> Precision:
        self._model()
        return self.engine.quantization.precision

    @property
    def kernels(self) -> Mapping[str, str]:
        return dict(self.engine.kernels)

    def sources(self, split: Split = "train") -> tuple[Source, ...]:
        if split == "train":
            return self._state.feed.sources()
        parts = self._state.plan.corpus.splits.get(split, ())
        return tuple(Source(name=part.name, size=part.size) for part in parts)

    def parameters(self, pattern: str = "*") -> dict[str, torch.nn.Parameter]:
        model = self._model()
        if self.recipe.parallel.gathers_weights_late:
            raise InputError(
                "with parallel.shard=parameters or overlap_param_gather, a rank has its weights "
                "only during a pass. Use run.parameter_state(...).weights, run.weight_squares or "
                "a patch, or choose another parallel.shard."
            )
        names = set(matching(pattern, model.shapes, "parameter"))
        if not names <= self.engine.exposed:
            self.engine.exposed |= names
            if hasattr(self.engine, "optimizer"):
                self.engine.optimizer.expose(names)
        return {shard.name: shard.parameter for shard in model.shards if shard.name in names}

    def weight_squares(self, pattern: str = "*") -> dict[str, torch.Tensor]:
        model = self._model()
        names = matching(pattern, model.shapes, "parameter")
        if not hasattr(self.engine, "optimizer"):
            if self.recipe.parallel.shard == "parameters":
                raise InputError(
                    "with parallel.shard=parameters there are no weights yet. "
                    "Use on_train_start or a later event."
                )
            shares = (ParamSlice.whole(shard, model.groups) for shard in model.shards)
            return weight_squares(names, shares, self.device)
        optimizer = self.engine.optimizer
        optimizer.adopt_edits()
        return weight_squares(names, [*optimizer.slots, *optimizer.frozen], self.device)

    def parameter_state(
        self, name: str, *, initial: Initial = "zeros", on_host: bool = False
    ) -> ShardedState:
        states = self.engine.states
        if name not in states:
            if not hasattr(self.engine, "optimizer"):
                raise InputError("there is no optimizer yet. Use on_train_start or a later event.")
            if name == LIVE or not re.fullmatch(r"[\w.-]+", name):
                raise InputError(
                    f"{name!r} cannot name a parameter state. Use a word such as 'ema'."
                )
            if initial not in get_args(Initial):
                raise InputError(f"initial must be 'zeros' or 'weights', not {initial!r}.")
            states[name] = ShardedState(self.engine.optimizer, self.activity.hook, initial, on_host)
        states[name].move(on_host)
        return states[name]

    def log(
        self,
        name: str,
        value: float | torch.Tensor,
        *,
        reduce: Reduction = "mean",
        weight: float | torch.Tensor = 1.0,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise InputError(f'log takes a name and then a value: log("x", 1), not {name!r:.40}.')
        if name in _LOOPS_OWN_METRICS:
            raise InputError(f"the loop reports {name!r} itself. Log under another name.")
        self._state.logbook.add(name, value, reduce, weight)

    def emit(self, event: type[Event], /, **fields: Any) -> None:
        if not (isinstance(event, type) and issubclass(event, Event)):
            raise InputError("emit takes an event's class and its fields: run.emit(MyEvent, x=1).")
        self._state.bus.emit(event, **fields)

    def around_hooks(self, context: Callable[[str], AbstractContextManager[Any]]) -> None:
        self._state.bus.surround(context)

    @contextmanager
    def around_passes(self, context: PassContext) -> Iterator[None]:
        if not hasattr(self.engine, "pipeline"):
            raise InputError("there are no passes yet. Use on_train_start or a later event.")
        contexts = self.engine.pipeline.pass_contexts
        contexts.append(context)
        try:
            yield
        finally:
            contexts.remove(context)

    def request_eval(
        self, *, split: Split = "valid", samples: int | None = None, weights: str | None = None
    ) -> None:
        if weights not in (None, LIVE, *self.engine.states):
            hint = suggest(str(weights), [LIVE, *self.engine.states])
            raise InputError(f"there are no weights called {weights!r}. {hint}")
        if split not in self.split_sizes:
            raise InputError(
                f"this run has no {split!r} data, only {', '.join(self.split_sizes)}. "
                "Set data.valid, data.test or data.split."
            )
        if (size := self.split_sizes[split]) is None:
            raise InputError("a stream cannot be evaluated on. Give some of it as data.valid.")
        count = size if samples is None else min(parse_count(samples), size)
        if count < 1:
            raise InputError(f"an evaluation needs at least one sample, not {samples}.")
        self._state.agreement.ask(Evaluate(split, count, weights or LIVE))

    def request_save(self, *, tag: str | None = None, background: bool = True) -> None:
        if tag is not None and not (isinstance(tag, str) and tag):
            raise InputError(f"a tag is a string with something in it, not {tag!r}.")
        self._state.agreement.ask(Save(tag, background))

    def expect_saves(self) -> None:
        self._state.expects_saves = True

    def request_delete(self, checkpoint: SavedCheckpoint) -> None:
        self._state.agreement.ask(Delete(checkpoint.step))

    def export_at_end(
        self,
        path: Path,
        *,
        weights: str = LIVE,
        format: ExportFormat = "huggingface",
        dtype: DType | None = None,
        ignore_patches: bool = False,
    ) -> None:
        export = ExportRequest(
            out=Path(path).absolute(),
            weights=weights,
            format=format,
            dtype=dtype,
            ignore_patches=ignore_patches,
            run_dir=self.directory,
        )
        export.check(self.engine.states)
        ModelContents.of_model(self._model(), self.recipe).check(format, ignore_patches)
        self._state.agreement.ask(export)

    def request_rollback(
        self, reason: str, *, skip_data: bool = True, before: int | None = None
    ) -> None:
        before = self.progress.step if before is None else min(before, self.progress.step)
        self._state.agreement.ask(RollBack(self._state.attribute(reason), skip_data, before))

    def gather(self, value: T) -> list[T]:
        return self._state.world.gather_for_hook(value)

    def abort(self, reason: str) -> NoReturn:
        try:
            if self._state.folder.record_failure(self.job, self.progress.step, reason, reason):
                print(f"error: {reason}", file=sys.stderr, flush=True)
            else:
                time.sleep(1)  # our exit could end the rank that is to speak
        finally:
            os._exit(1)

    def request_stop(self, reason: str, *, requeue: bool = False) -> None:
        self._state.agreement.ask(Stop(self._state.attribute(reason), requeue))

    def _model(self) -> Model:
        if not hasattr(self.engine, "model"):
            raise InputError("there is no model yet. Use on_model_built or a later event.")
        return self.engine.model
