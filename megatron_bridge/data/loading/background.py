"""A thread that works on data beside the main one."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

R = TypeVar("R")


class Background:
    """Runs calls in order on one thread. An executor's would keep a failed process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="data", daemon=True)
        self._is_closed = False

    def submit(self, call: Callable[[], R]) -> Future[R]:
        if self._thread.ident is None:
            self._thread.start()
        done: Future[R] = Future()
        self._calls.put((done, call))
        return done

    def close(self) -> None:
        """Waits a little: a thread that is inside torch when Python exits aborts the process."""
        self._is_closed = True
        if self._thread.is_alive():
            self._calls.put(None)
            self._thread.join(timeout=5)

    def _serve(self) -> None:
        while (item := self._calls.get()) and not self._is_closed:
            done, call = item
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(call())
                except BaseException as error:
                    done.set_exception(error)
