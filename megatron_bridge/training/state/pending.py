"""Carries from one job to the next what hooks asked for or logged too late for the saved step."""

import logging
import os
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megatron_bridge.checkpoint.manifest import Pending
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.engine.engine import Engine
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.metrics import Tally
from megatron_bridge.training.agreement.requests import (
    Delete,
    Evaluate,
    ExportAtEnd,
    Generate,
    LogText,
    Query,
    Request,
    RollBack,
    Save,
    Score,
    SetBlend,
    SetRate,
    SkipData,
    Steer,
    Stop,
)
from megatron_bridge.training.state.steering import checked_weights

_KINDS: dict[str, type[Request]] = {
    "evaluate": Evaluate,
    "save": Save,
    "delete": Delete,
    "export": ExportAtEnd,
    "roll_back": RollBack,
    "stop": Stop,
    "set_rate": SetRate,
    "set_blend": SetBlend,
    "skip_data": SkipData,
    "score": Score,
    "generate": Generate,
    "log_text": LogText,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}

_log = logging.getLogger(__name__)


@dataclass
class PendingWork:
    plan: Plan
    engine: Engine
    agreement: Agreement
    stoppers: set[str | None] = field(default_factory=set)
    """The hooks whose requests to stop are ending this job."""
    woken: frozenset[str] = frozenset()
    """The hooks that got the last `MetricsReady` only because the job ends."""
    _loaded: Pending = field(default_factory=Pending)

    def is_due_to_stop(self, request: Request) -> bool:
        """Whether the request is part of ending this job, so that an unbroken run lacks it."""
        goes_with_stop = isinstance(request, Stop) or (
            isinstance(request, Save) and not request.tag
        )
        if request.event == "MetricsReady" and request.hook in self.woken:
            return True
        return request.event == "LastStep" or (goes_with_stop and request.hook in self.stoppers)

    def record(self) -> Pending:
        """What is waiting for the next step. Call it after an exchange."""
        waiting = (each for each in self.agreement.agreed if type(each) in _NAMES)
        requests = (self._encode(each) for each in waiting if not self.is_due_to_stop(each))
        tallies = self.agreement.tallies.items()
        metrics = ((name, tally.reduce, tally.total, tally.weight) for name, tally in tallies)
        held = self._loaded  # a branch saves before it has released what its trunk left waiting
        return Pending(requests=(*held.requests, *requests), metrics=(*metrics, *held.metrics))

    def load(self, pending: Pending) -> None:
        """It is held until `release`, since it belongs to the step after the saved one."""
        self._loaded = pending

    def release(self) -> None:
        """A collective."""
        loaded, self._loaded = self._loaded, Pending()
        self.restore_metrics(loaded)
        if loaded.requests:
            world = self.engine.world
            requests = list(self._decode(loaded.requests)) if world.ranks.is_main else []
            self.agreement.agreed[:0] = world.from_main(requests)

    def rewind_rates(self, target: Pending, step: int, askers: Container[str | None]) -> None:
        """After a rollback to `step`, which the hooks in `askers` asked for. A collective.

        Their requests outlast it, so that one can roll back and lower the rate. So do those of
        hooks that do not rewind. For the others, the checkpoint's requests count.
        """
        kept = [name for name, hook in self.plan.hooks.items() if not hook.rewinds]
        waiting = self.agreement.take(SetRate)
        self.agreement.agreed += [e for e in self._stored(target, SetRate) if e.hook not in kept]
        self.agreement.agreed += [
            replace(each, step=step) for each in waiting if each.hook in kept or each.hook in askers
        ]

    def rewind_steering(self, target: Pending, step: int, askers: Container[str | None]) -> None:
        """Like `rewind_rates`, but the data's order rewinds for every hook. A collective."""
        waiting = self.agreement.take(Steer)
        self.agreement.agreed += self._stored(target, SetBlend, SkipData)
        self.agreement.agreed += [replace(e, step=step) for e in waiting if e.hook in askers]

    def rewind_queries(self, target: Pending) -> None:
        """After a rollback, the queries and texts that wait are the checkpoint's. A collective."""
        self.agreement.take(Query)
        self.agreement.take(LogText)
        self.agreement.agreed += self._stored(target, Score, Generate, LogText)

    def restore_metrics(self, pending: Pending) -> None:
        self.agreement.join(
            (name, Tally(reduce, total, weight)) for name, reduce, total, weight in pending.metrics
        )

    def _stored(self, pending: Pending, *kinds: type[Request]) -> list[Request]:
        """A collective."""
        names, world = [_NAMES[kind] for kind in kinds], self.engine.world
        stored = [each for each in pending.requests if each.get("kind") in names]
        return world.from_main(list(self._decode(stored)) if world.ranks.is_main else [])

    def _encode(self, request: Request) -> dict[str, Any]:
        stored: dict[str, Any] = {"kind": _NAMES[type(request)]} | asdict(request)
        if isinstance(request, ExportAtEnd):
            run_dir, out = self.plan.recipe.run_dir.absolute(), request.export.out
            place = out.relative_to(run_dir) if out.is_relative_to(run_dir) else out
            stored["export"] |= {"out": str(place), "run_dir": None}
            stored["folder"] = None if _stays_inside(place) else _identity(run_dir)
        return stored

    def _decode(self, requests: Iterable[dict[str, Any]]) -> Iterable[Request]:
        for stored in requests:
            try:
                request = TypeAdapter(_KINDS[stored["kind"]]).validate_python(stored)
                if isinstance(request, ExportAtEnd):
                    if self._is_asked_anew(request):
                        continue
                    request = self._placed(request, stored["folder"])
                self._check_possible(request)
            except (LookupError, TypeError, ValueError) as error:
                kind, hook = stored.get("kind"), stored.get("hook")
                _log.warning("Dropping a request of hook %r to %s: %s", hook, kind, error)
            else:
                yield request

    def _is_asked_anew(self, export: ExportAtEnd) -> bool:
        """A request that a hook makes at the start of every job follows the current recipe."""
        if export.event not in ("TrainStart", "CheckpointLoaded"):
            return False
        asking = {each.hook for each in self.agreement.agreed if isinstance(each, ExportAtEnd)}
        return export.hook in asking or export.hook not in self.plan.hooks

    def _placed(self, request: ExportAtEnd, folder: object) -> ExportAtEnd:
        """A copy of the run, which may be someone else's, cannot send an export outside itself."""
        run_dir, stored = self.plan.recipe.run_dir, request.export
        if not _stays_inside(stored.out) and folder != _identity(run_dir):
            raise ValueError(
                f"{str(stored.out)!r} is outside the run, which has been moved or copied since. "
                "Use `megatron-hooks export` at the end."
            )
        out = run_dir.absolute() / stored.out
        return replace(request, export=replace(stored, out=out, tokenizer=None, run_dir=run_dir))

    def _check_possible(self, request: Request) -> None:
        if isinstance(request, ExportAtEnd):
            request.export.check(list(self.engine.states))
        is_own = isinstance(request, SetRate | Query | Steer)
        if is_own and request.hook not in (None, *self.plan.hooks):
            raise ValueError("this job lacks that hook.")
        if isinstance(request, SetBlend):
            checked_weights(dict(request.weights), self.plan.corpus)
        if isinstance(request, Query) and request.weights not in (LIVE, *self.engine.states):
            raise ValueError(f"this job lacks the weights {request.weights!r}.")
        if isinstance(request, Evaluate):
            corpus = self.plan.corpus
            size = corpus.size(request.split) if request.split in corpus.splits else None
            has_weights = request.weights in (LIVE, *self.engine.states)
            if not (has_weights and size and request.samples <= size):
                raise ValueError(f"this job lacks that {request.split} data, or those weights.")


def _stays_inside(place: Path) -> bool:
    return not place.is_absolute() and ".." not in place.parts


def _identity(folder: Path) -> list[object]:
    """Differs for a copy of the folder, even one at the same path on another machine."""
    return [os.path.realpath(folder), folder.stat().st_ino]
