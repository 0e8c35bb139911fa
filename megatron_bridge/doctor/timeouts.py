"""Timeouts for calls that may hang, such as a collective, the GPU driver or a network mount."""

import contextvars
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from megatron_bridge.errors import is_lost_connection

T = TypeVar("T")

_THREAD = "doctor"
# Under `ulimit -s unlimited`, which clusters set, a thread gets 2 MiB: too little to compile.
_STACK_BYTES = 64 << 20
_MAX_PAUSE = 0.25
_MAX_MESSAGE_LENGTH = 1000


@dataclass(frozen=True)
class CallResult(Generic[T]):
    value: T | None = None
    problem: str | None = None
    is_stuck: bool = False
    lost_a_peer: bool = False


def call_with_timeout(seconds: float, work: Callable[[], T]) -> CallResult[T]:
    """Call `work` in a daemon thread, which is abandoned if it does not return in time."""
    attempts: list[CallResult[T]] = []

    def attempt() -> None:
        try:
            attempts.append(CallResult(work()))
        except BaseException as error:
            problem = f"{type(error).__name__}: {str(error).strip()[:_MAX_MESSAGE_LENGTH]}"
            attempts.append(CallResult(problem=problem, lost_a_peer=is_lost_connection(error)))

    context = contextvars.copy_context()  # torch keeps its compiler's settings there
    thread = threading.Thread(target=context.run, args=(attempt,), name=_THREAD, daemon=True)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join(seconds)
    frame = sys._current_frames().get(thread.ident or 0)
    if attempts:
        return attempts[0]
    last = traceback.extract_stack(frame)[-1]
    place = f"{last.name} ({Path(last.filename).name}:{last.lineno})"
    return CallResult(problem=f"not done after {seconds:g} s, in {place}", is_stuck=True)


def exit_if_stuck(status: int) -> None:
    """Skip Python's normal shutdown, which would wait for a hung thread's process group."""
    if any(thread.name == _THREAD for thread in threading.enumerate()):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    pause = 0.002
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.3 * pause, _MAX_PAUSE)
    return True
