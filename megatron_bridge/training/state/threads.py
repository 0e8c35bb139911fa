"""Work that goes on beside training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def in_thread(name: str, work: Callable[..., None], *arguments: Any) -> Future[None]:
    """Run `work` in a daemon thread. An executor's threads would keep a failed process alive."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done
