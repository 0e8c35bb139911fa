"""Passes the signals that reach a launcher on to its ranks."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType


class Relay:
    """Each rank leads a process group, so a signal reaches it once, and through here."""

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.received: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGTSTP):
                    undo.callback(signal.signal, number, signal.signal(number, self._pass_on))
            yield

    def send(self, number: int) -> None:
        for pid in self.ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_all(self) -> None:
        """The ranks, and whatever they have started."""
        self.send(signal.SIGKILL)
        while self.ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.ranks.pop(), signal.SIGKILL)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTSTP:  # Ctrl-Z
            self.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.send(signal.SIGCONT)
            return
        is_repeated = number in self.received
        self.received.append(number)
        self.send(number)
        if number == signal.SIGINT and is_repeated:
            raise KeyboardInterrupt
