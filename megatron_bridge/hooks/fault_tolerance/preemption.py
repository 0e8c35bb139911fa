"""The hook that saves and stops when the scheduler preempts the job, or on Ctrl-C."""

import logging
import signal
import threading
from types import FrameType
from typing import Any

from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook

_log = logging.getLogger(__name__)


class Preemption(Hook):
    """Save and stop as `interrupted` when any rank gets SIGTERM, SIGUSR1 or Ctrl-C.

    The run stops at the end of the step. A second Ctrl-C ends it at once.
    """

    needs_every_step = True

    save: bool = True
    """Save even if the `checkpoint` hook is off. With no checkpoint, a requeued job starts over."""

    _received: list[signal.Signals] = []  # noqa: RUF012
    _previous: dict[signal.Signals, Any] = {}  # noqa: RUF012

    def on_setup(self, event: events.Setup) -> None:
        self._received = []
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._record_signal)

    def on_train_start(self, event: events.TrainStart) -> None:
        self._stop_if_signalled(event)

    def on_step_end(self, event: events.StepEnd) -> None:
        self._stop_if_signalled(event)

    def on_eval_end(self, event: events.EvalEnd) -> None:
        self._stop_if_signalled(event)

    def on_train_end(self, event: events.TrainEnd) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(signal.Signals(number))

    def _stop_if_signalled(self, event: events.Event) -> None:
        if self._received:
            first = self._received[0]
            if first == signal.SIGINT and event.run.ranks.is_main:
                _log.info("Saving and stopping. Press Ctrl-C again to end at once.")
            event.run.request_stop("Ctrl-C" if first == signal.SIGINT else first.name, requeue=True)
            if self.save:
                event.run.request_save(background=False)
