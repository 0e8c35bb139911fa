"""Keeps Gloo's threads from spinning when ranks fill the machine's cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def without_preemption_on_waking() -> Iterator[None]:
    """For this thread and those that it starts, unless the user has chosen a policy.

    Gloo's socket thread wakes when data arrives, takes the core from the thread that holds its
    lock, and polls for that lock until its time slice ends. Linux's batch policy has the same
    priority, but a thread that wakes waits for its turn.
    """
    is_changed = False
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
