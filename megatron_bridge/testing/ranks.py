"""Trains on several local ranks, and returns each rank's hooks for a test to inspect."""

import functools
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

from megatron_bridge.checkpoint.run_folder import read_metrics
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import InputError
from megatron_bridge.launch.local import run_local
from megatron_bridge.placement import Placement
from megatron_bridge.planning.hook_setup import GivenHooks, collect_hooks
from megatron_bridge.training.result import Result
from megatron_bridge.training.trainer import Trainer

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of a run, as one rank saw it."""

    result: Result
    hooks: list[Any]
    """The hooks that were passed in, in the same order, with their final state on this rank."""

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The current lines of the run's `metrics.jsonl`."""
        return read_metrics(self.result.directory)

    def column(self, name: str) -> list[Any]:
        """The values of one metric, from the steps that logged it."""
        return [line[name] for line in self.metrics if name in line]


def fit_on_ranks(
    recipe: Recipe, hooks: GivenHooks = (), *, nproc: int = 1, timeout: float | None = 300
) -> list[Outcome]:
    """Train on `nproc` ranks, and return their outcomes in order.

    With one rank, training runs in this process and uses the hook objects themselves. With more,
    each rank gets copies of the hooks, and is killed after `timeout` seconds.
    """
    if nproc < 1:
        raise InputError(f"nproc must be 1 or more, not {nproc}.")
    fit = functools.partial(_fit, recipe, collect_hooks(hooks))
    return [fit(None)] if nproc == 1 else in_new_processes(fit, nproc, timeout)


def _fit(
    recipe: Recipe, hooks: list[Hook] | dict[str, Hook], placement: Placement | None
) -> Outcome:
    result = Trainer(recipe, hooks, placement=placement).fit()
    return Outcome(result=result, hooks=list(hooks.values()) if isinstance(hooks, dict) else hooks)


def in_new_processes(
    work: Callable[[Placement], T], nproc: int, timeout: float | None = None
) -> list[T]:
    """Like `run_local`, but classes may come from a function, a notebook or an unguarded script."""
    try:
        packed = cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"the hooks cannot be copied to other ranks ({error}). "
            "Open files and start threads in on_setup, not before."
        ) from None
    # cloudpickle sends `__main__`'s classes by value, so the ranks need not run the script again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        results = run_local(functools.partial(_unpack_and_run, packed), nproc, timeout)
    finally:
        sys.modules["__main__"] = main
    return list(map(pickle.loads, results))


def _unpack_and_run(packed: bytes, placement: Placement) -> bytes:
    result: bytes = cloudpickle.dumps(pickle.loads(packed)(placement))
    return result
