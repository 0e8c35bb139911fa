"""Decides when Python's collector runs. With torch loaded, a full collection is slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_last_run_failed = False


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


@contextmanager
def collected_afterwards() -> Iterator[None]:
    """Decorates a run, which is a web of cycles that holds the model and the groups' threads.

    Older objects are left alone meanwhile, or the other ranks would wait while they are walked.
    A run that fails lives on in its traceback, so the next one collects it.
    """
    global _last_run_failed
    if _last_run_failed:
        gc.collect()
    _last_run_failed = True
    gc.freeze()
    try:
        yield
        gc.collect()
        _last_run_failed = False
    finally:
        gc.unfreeze()
