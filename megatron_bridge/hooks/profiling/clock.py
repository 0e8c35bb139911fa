"""Timestamps on a rank's device. On a GPU they are CUDA events, since the host runs ahead."""

import time
from typing import Any

from megatron_bridge.core.run import Run

Mark = Any


def mark(run: Run) -> Mark:
    """A timestamp, taken without synchronising the device."""
    if run.device.type != "cuda":
        return time.perf_counter()
    from torch.cuda import Event

    moment = Event(enable_timing=True)
    moment.record()
    return moment


def has_passed(moment: Mark) -> bool:
    return isinstance(moment, float) or bool(moment.query())


def seconds_between(start: Mark, end: Mark) -> float:
    """The time between two marks. It waits until the device has reached `end`."""
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end) / 1000)
