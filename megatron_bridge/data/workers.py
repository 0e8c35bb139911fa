"""Worker processes and a background thread, for tokenising and prefetching."""

import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, Generic, TypeVar

from megatron_bridge.garbage_collection import collector_paused

T = TypeVar("T")
R = TypeVar("R")

_work: Callable[[Any], Any]


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Worker(ForkProcess):
    terminate = ForkProcess.kill  # it ignores SIGTERM


class _Context(ForkContext):
    Process = _Worker


class Workers(Generic[T, R]):
    """Forked workers. They inherit `work`, so it is not pickled and a script needs no main guard.

    They ignore the signals that a scheduler sends to a whole job, and exit with their parent.
    """

    def __init__(self, work: Callable[[T], R], count: int) -> None:
        self.count = count
        self._pool = ProcessPoolExecutor(count, _Context(), _init_worker, (work,))
        with warnings.catch_warnings(), collector_paused():
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            self._pool.submit(int).result()  # the first task forks them all

    def map(self, items: Iterable[T]) -> Iterator[R]:
        """The results in order, with only a few items in flight at a time."""
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(self._pool.submit(_run_in_worker, item))
                if len(pending) > 2 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenProcessPool:
            raise RuntimeError("a data worker was killed, perhaps for lack of memory") from None

    def close(self) -> None:
        for process in list((self._pool._processes or {}).values()):
            process.kill()  # it may be stuck in a user's code
        # Otherwise the pool would wait for the rest of a result that a worker had begun to send.
        self._pool._result_queue._writer.close()  # type: ignore[attr-defined]
        self._pool.shutdown(cancel_futures=True)


def _init_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # the parent's garbage may own threads, and freeing it here would wait for them
    gc.enable()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    # The parent's thread pools did not survive the fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_in_worker(item: Any) -> Any:
    return _work(item)


class BackgroundThread:
    """Runs calls in order on a daemon thread. An executor would keep a failed process alive."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name="data", daemon=True)
        self._is_closed = False

    def submit(self, call: Callable[..., R], *arguments: Any) -> Future[R]:
        if self._thread.ident is None:
            self._thread.start()
        done: Future[R] = Future()
        self._calls.put((done, lambda: call(*arguments)))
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
