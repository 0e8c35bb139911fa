"""Controls when Python's garbage collector runs. With torch loaded, a full collection is slow."""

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
    """Pause the collector during imports, which create many objects and no garbage."""
    with collector_paused():
        yield
        gc.freeze()
        gc.unfreeze()  # they are now in the oldest generation, without having been walked


def collected_afterwards(run: Callable[P, T]) -> Callable[P, T]:
    """Collect after a run, whose reference cycles hold the model and the process groups' threads.

    Older objects are frozen during the run, since other ranks would wait while they are scanned. A
    failed run lives as long as its traceback, so later runs collect first until it is gone.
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
