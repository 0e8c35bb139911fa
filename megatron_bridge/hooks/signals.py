"""The hook that carries out `megatron-hooks signal`."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run
from megatron_bridge.errors import InputError
from megatron_bridge.hooks.evaluation import Evaluation
from megatron_bridge.storage.locations import Location
from megatron_bridge.storage.mailbox import Mailbox, Signal

_log = logging.getLogger(__name__)


class Signals(Hook):
    """Save, evaluate or stop when `megatron-hooks signal` asks for it."""

    needs_every_step = True

    _listeners: tuple["_Listener", ...] = ()
    _followed: tuple[Signal, ...] = ()
    """Since the latest step ended."""
    _is_ending: bool = False

    def on_setup(self, event: events.Setup) -> None:
        run = event.run
        self._is_ending, self._followed = False, ()
        if run.ranks.is_main:
            refusal = partial(self._refusal, "valid" in run.split_sizes)
            homes: list[Location] = [run.recipe.run_dir]
            if run.recipe.remote_dir is not None:
                homes.append(run.recipe.remote_dir)
            self._listeners = tuple(_Listener(Mailbox(home), run.job, refusal) for home in homes)

    def on_step_end(self, event: events.StepEnd) -> None:
        self._is_ending = False  # a rollback may have reopened the run
        self._followed = ()
        self._follow(event.run)

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        for signal in self._followed:  # a rollback cancels its step's saves and evaluations
            _carry_out(signal, event.run)

    def on_last_step(self, event: events.LastStep) -> None:
        self._is_ending = True
        self._follow(event.run)

    def on_train_end(self, event: events.TrainEnd) -> None:
        self._is_ending = True
        listeners, self._listeners = self._listeners, ()
        for listener in listeners:
            listener.close()
            for signal in listener.taken:
                _log.warning("The job ended before it could follow the signal %s.", signal.action)

    def _follow(self, run: Run) -> None:
        for listener in self._listeners:
            while listener.taken:
                signal = listener.taken.popleft()
                self._followed += (signal,)
                _carry_out(signal, run)

    def _refusal(self, can_evaluate: bool, signal: Signal) -> str:
        if self._is_ending:
            return "it is ending already."
        if signal.action == "evaluate" and not can_evaluate:
            return "it has no validation data. Start it again with data.valid."
        return ""


def _carry_out(signal: Signal, run: Run) -> None:
    _log.info("Step %d: following the signal %s.", run.progress.step, signal.action)
    if signal.action == "evaluate":
        hook = next((each for each in run.hooks.values() if isinstance(each, Evaluation)), None)
        if hook is None:
            run.request_eval()
        else:  # on the same samples as the other validations
            hook.validate_now(run)
        return
    run.request_save(tag=signal.tag, background=signal.action == "save")
    if signal.action == "stop":
        run.request_stop("megatron-hooks signal asked for it")


class _Listener:
    """Polls on a thread, so that no step waits for a file system or a store."""

    def __init__(self, mailbox: Mailbox, job: str, refusal: Callable[[Signal], str]) -> None:
        self.taken = deque[Signal]()
        self._mailbox, self._job, self._refusal = mailbox, job, refusal
        self._seen: set[str] = set()
        self._unanswered: dict[str, tuple[Signal | None, str]] = {}
        """With the refusal, if any. An answer that may not have arrived is sent again."""
        self._earlier: set[str] | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="signals", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=2)  # in an outage, a request takes far longer

    def _listen(self) -> None:
        is_failing = False
        while not self._closed.is_set():
            try:
                self._poll()
                is_failing = False
            except (OSError, InputError) as error:
                if not (is_failing or self._closed.is_set()):
                    _log.warning("Cannot look for signals, and will keep trying: %s", error)
                is_failing = True
            self._closed.wait(self._mailbox.interval)

    def _poll(self) -> None:
        waiting = self._mailbox.waiting()
        if self._earlier is None:
            self._earlier = set(waiting)
        for id_ in waiting:
            if id_ in self._seen:
                continue
            if (signal := self._mailbox.read(id_)) is None:
                refusal = "it does not know that signal. Use the job's version of megatron-hooks."
            elif id_ in self._earlier:
                refusal = "it had not begun yet. Send the signal again."
            else:
                refusal = self._refusal(signal)
            self._unanswered[id_] = signal, refusal
            self._seen.add(id_)
        for id_, (signal, refusal) in list(self._unanswered.items()):
            if self._mailbox.answer(id_, self._job, refusal) and signal and not refusal:
                self.taken.append(signal)
            del self._unanswered[id_]
