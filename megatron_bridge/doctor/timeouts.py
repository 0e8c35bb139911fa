"""Time limits, for calls that may never return: a collective, a driver, a mount."""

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
# Under `ulimit -s unlimited`, which clusters set, a thread gets 2 MiB: little for torch.compile.
_STACK_BYTES = 64 << 20
_LONGEST_PAUSE = 0.25
_LONGEST_MESSAGE = 1000


@dataclass(frozen=True)
class Attempt(Generic[T]):
    value: T | None = None
    problem: str | None = None
    is_stuck: bool = False
    lost_a_peer: bool = False


def call_within(seconds: float, work: Callable[[], T]) -> Attempt[T]:
    """In a thread, which is left behind if it does not return."""
    attempts: list[Attempt[T]] = []

    def attempt() -> None:
        try:
            attempts.append(Attempt(work()))
        except BaseException as error:
            problem = f"{type(error).__name__}: {str(error).strip()[:_LONGEST_MESSAGE]}"
            attempts.append(Attempt(problem=problem, lost_a_peer=is_lost_connection(error)))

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
    return Attempt(problem=f"not done after {seconds:g} s, in {place}", is_stuck=True)


def exit_if_stuck(status: int) -> None:
    """Python's orderly exit would wait for a process group that a thread is stuck in."""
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
        pause = min(1.3 * pause, _LONGEST_PAUSE)
    return True
