"""Between two steps: the ranks evaluate, save, roll back or stop, if any of them asked to."""

from dataclasses import dataclass, field
from types import MappingProxyType

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.run import Ranks, State
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import Evaluate, RollBack, Stop
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.rollback import Rollbacks, first_of
from megatron_bridge.training.state.saving import Saver


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str


@dataclass
class Boundary:
    evaluator: Evaluator
    saver: Saver
    rollbacks: Rollbacks
    progress: RunProgress
    agreement: Agreement
    ranks: Ranks
    bus: Bus
    ending: Ending | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of the latest step."""
    _paused: frozenset[str] = frozenset()
    """The hooks that were not due in the last step."""

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, publish the step's metrics, agree again if anything ran, and save.

        A rollback takes the place of the evaluations and the save that have not happened yet.
        """
        if not step_metrics:  # a hook's state that cannot be saved should fail now, not in an hour
            self.saver.snapshots.hooks.encode()
            self.saver.replicas.guard(self.saver.engine)
        self.saver.poll()
        self._agree()
        if self.saver.collect():
            self._agree()
        results: dict[str, float] = {}
        is_planned = self.progress.is_over or any(
            isinstance(each, Evaluate) and each.event != "LastStep"
            for each in self.agreement.agreed
        )
        if not self.agreement.holds(RollBack):
            for metrics in self.evaluator.evaluate_requested():
                results |= metrics
                self._agree()
        if step_metrics or results:  # there may be neither before the first step
            self._publish(step_metrics, results)
        if results and is_planned:  # without the stop, these requests would wait for the next step
            self._agree()
        elif self.ending is not None:
            self.saver.pending.woken = self._paused
        if requests := self.agreement.take(RollBack):
            self._roll_back(requests)
        self.saver.act(self.metrics, is_last=self.ending is not None)
        self.saver.pending.release()

    def _roll_back(self, requests: list[RollBack]) -> None:
        if self.rollbacks.roll_back(requests):
            self.metrics = {}
            if self.ending is not None and self.ending.state == "finished":
                self.ending, self._paused = None, frozenset()
                self.saver.pending.stoppers, self.saver.pending.woken = set(), frozenset()
        elif self.ranks.is_main:
            reason = f"{first_of(requests).reason}, and there is no checkpoint to roll back to"
            self.agreement.ask(Stop(reason, requeue=False))
        self._agree()

    def _publish(self, step_metrics: dict[str, float], results: dict[str, float]) -> None:
        progress = self.progress.now
        counters = {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}
        self.metrics = counters | step_metrics | self.agreement.take_metrics() | results
        self.bus.emit(
            events.MetricsReady, step=progress.step, metrics=MappingProxyType(self.metrics)
        )

    def _agree(self) -> None:
        self.agreement.exchange()
        while not (self.ending is None and self.agreement.holds(RollBack)):
            if (ending := self._find_ending()) is None:
                return
            self.ending = ending
            self._paused |= self.bus.paused
            if ending.state != "interrupted":  # the next job goes on with the same intervals
                self.bus.unpause_all()
            step = self.progress.now.step
            self.bus.emit(events.LastStep, step=step, state=ending.state, reason=ending.reason)
            self.agreement.exchange()

    def _find_ending(self) -> Ending | None:
        """A new ending. An interrupted run can still be stopped for good, after an evaluation."""
        stops = [each for each in self.agreement.agreed if isinstance(each, Stop)]
        self.saver.pending.stoppers.update(stop.hook for stop in stops)
        if self.ending is not None and self.ending.state == "finished":
            return None  # a rollback may yet reopen the run, and then the stops count
        self.agreement.take(Stop)
        if self.ending is None and self.progress.is_over:
            return Ending("finished", "reached the recipe's duration")
        # A run that one hook wants ended for good must not be requeued because another asks.
        stop = min(stops, key=lambda stop: stop.requeue, default=None)
        if stop is None:
            return None
        ending = Ending("interrupted" if stop.requeue else "stopped", stop.reason)
        is_new = self.ending is None or (self.ending.state == "interrupted" and not stop.requeue)
        return ending if is_new else None
