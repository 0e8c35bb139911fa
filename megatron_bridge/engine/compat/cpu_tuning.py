"""Tunes glibc's allocator and Linux's scheduler for the duration of a run on the CPU."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DURING_A_RUN = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# The limits of glibc's dynamic thresholds, which it stops adjusting once `mallopt` is called.
_AFTERWARDS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Keep freed memory, so that no step faults it in again. A user's own tuning is left alone."""
    is_tuned = any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES")) and name != "MALLOC_ARENA_MAX"
        for name in os.environ
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _DURING_A_RUN.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _AFTERWARDS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def without_preemption_on_waking() -> Iterator[None]:
    """Use SCHED_BATCH for this thread and those it starts, unless the user has chosen a policy.

    Gloo's socket thread wakes when data arrives, preempts the thread that holds its lock, and spins
    on that lock for a time slice. SCHED_BATCH has the same priority, but waking does not preempt.
    """
    with ExitStack() as undo:
        with suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
