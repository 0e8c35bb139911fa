"""Decides when Python's collector runs. With torch loaded, a full collection is slow."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Marker:
    pass


_failed_runs: list[weakref.ref[_Marker]] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage."""
    with collector_paused():
        yield
        gc.freeze()
        gc.unfreeze()  # they are now in the oldest generation, without having been walked


def collected_afterwards(run: Callable[P, T]) -> Callable[P, T]:
    """For a run, which is a web of cycles that holds the model and the groups' threads.

    Older objects are left alone meanwhile, or the other ranks would wait while they are walked.
    A run that fails lives as long as its traceback, so later ones collect until that has gone.
    """

    @functools.wraps(run)
    def collecting(*args: P.args, **kwargs: P.kwargs) -> T:
        if _failed_runs:
            gc.collect()
            _failed_runs[:] = [each for each in _failed_runs if each()]
        gc.freeze()
        try:
            result = run(*args, **kwargs)
        except BaseException:
            marker = _Marker()  # this frame holds it, and the traceback holds this frame
            _failed_runs.append(weakref.ref(marker))
            raise
        else:
            gc.collect()
            return result
        finally:
            gc.unfreeze()

    return collecting
