"""Between two steps: the ranks evaluate, save, roll back or stop, if any of them asked to."""

from dataclasses import dataclass, field
from types import MappingProxyType

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.run import Ranks, State
from megatron_bridge.training.agreement import Agreement
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.requests import Delete, RollBack, Stop
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.rollback import Rollbacks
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

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, publish the step's metrics, agree again if anything ran, and save.

        A rollback takes the place of the evaluations and the save that have not happened yet.
        """
        if not step_metrics:  # a hook's state that cannot be saved should fail now, not in an hour
            self.saver.snapshots.hooks.encode()
        self.saver.poll()
        self._agree()
        if self.saver.collect():
            self._agree()
        results: dict[str, float] = {}
        if not self.agreement.holds(RollBack):
            for metrics in self.evaluator.evaluate_requested():
                results |= metrics
                self._agree()
        if step_metrics or results:  # there may be neither before the first step
            self._publish(step_metrics, results)
        if results:
            self._agree()
        if requests := self.agreement.take(RollBack):
            self._roll_back(min(requests, key=lambda each: (each.before, not each.skip_data)))
        self.saver.act(self.metrics, is_last=self.ending is not None)

    def _roll_back(self, request: RollBack) -> None:
        if self.rollbacks.roll_back(request):
            # Drop the pending deletions, which were chosen among checkpoints that are now gone.
            self.agreement.exchange()
            self.agreement.take(Delete)
            self.metrics = {}
            if self.ending is not None and self.ending.state == "finished":
                self.ending = None
        elif self.ranks.is_main:
            reason = f"{request.reason}, and there is no checkpoint to roll back to"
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
        may_end = self.ending is None and not self.agreement.holds(RollBack)
        if may_end and (ending := self._find_ending()):
            self.ending = ending
            self.bus.unpause_all()
            step = self.progress.now.step
            self.bus.emit(events.LastStep, step=step, state=ending.state, reason=ending.reason)
            self.agreement.exchange()

        if self.ending is not None and self.ending.state == "interrupted":
            # A hook may still end the run for good, after the last evaluation for instance.
            stops = self.agreement.take(Stop, lambda stop: not stop.requeue)
            if stops:
                self.ending = Ending("stopped", stops[0].reason)

    def _find_ending(self) -> Ending | None:
        stops = self.agreement.take(Stop)
        if self.progress.now.step >= self.progress.now.total_steps:
            return Ending("finished", "reached the recipe's duration")
        if not stops:
            return None
        # A run that one hook wants ended for good must not be requeued because another asks.
        stop = min(stops, key=lambda stop: stop.requeue)
        return Ending("interrupted" if stop.requeue else "stopped", stop.reason)
