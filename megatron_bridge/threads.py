"""Work that goes on beside training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(name: str, work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run `work` in a daemon thread. An executor's threads would keep a failed process alive."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work(*arguments))
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done
