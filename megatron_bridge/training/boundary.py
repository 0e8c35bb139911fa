"""Between two steps: the ranks evaluate, save, roll back or stop, if any of them asked to."""

from dataclasses import dataclass
from types import MappingProxyType

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.run import Ranks, State
from megatron_bridge.training.agreement import Agreement, Delete, RollBack, Stop
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.rollback import Rollbacks
from megatron_bridge.training.state.saving import Saver


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str


class Boundary:
    def __init__(
        self,
        evaluator: Evaluator,
        saver: Saver,
        rollbacks: Rollbacks,
        progress: RunProgress,
        agreement: Agreement,
        ranks: Ranks,
        bus: Bus,
    ) -> None:
        self.ending: Ending | None = None
        self.metrics: dict[str, float] = {}
        """The metrics of the latest step."""
        self._evaluator, self._saver, self._rollbacks = evaluator, saver, rollbacks
        self._progress, self._agreement, self._ranks, self._bus = progress, agreement, ranks, bus

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, publish the step's metrics, agree again if anything ran, and save.

        A rollback takes the place of the evaluations and the save that have not happened yet.
        """
        agreement = self._agreement
        if not step_metrics:  # a state that cannot be saved should show now, not in an hour
            self._saver.check_hook_states()
        self._saver.poll()
        self._agree()
        if self._saver.collect():
            self._agree()
        results: dict[str, float] = {}
        if not agreement.holds(RollBack):
            for metrics in self._evaluator.evaluate_requested():
                results |= metrics
                self._agree()
        if step_metrics or results:  # there may be neither before the first step
            self._publish(step_metrics, results)
        if results:
            self._agree()
        if requests := agreement.take(RollBack):
            self._roll_back(min(requests, key=lambda each: (each.before, not each.skip_data)))
        self._saver.act(self.metrics, is_last=self.ending is not None)

    def _roll_back(self, request: RollBack) -> None:
        if self._rollbacks.roll_back(request):
            # Drop the pending deletions, which were chosen among checkpoints that are now gone.
            self._agreement.exchange()
            self._agreement.take(Delete)
            self.metrics = {}
            if self.ending is not None and self.ending.state == "finished":
                self.ending = None
        elif self._ranks.is_main:
            reason = f"{request.reason}, and there is no checkpoint to roll back to"
            self._agreement.ask(Stop(reason, requeue=False))
        self._agree()

    def _publish(self, step_metrics: dict[str, float], results: dict[str, float]) -> None:
        progress = self._progress.now
        counters = {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}
        self.metrics = counters | step_metrics | self._agreement.take_metrics() | results
        self._bus.emit(
            events.MetricsReady, step=progress.step, metrics=MappingProxyType(self.metrics)
        )

    def _agree(self) -> None:
        self._agreement.exchange()
        if (
            self.ending is None
            and not self._agreement.holds(RollBack)
            and (ending := self._find_ending())
        ):
            self.ending = ending
            self._bus.unpause_all()
            self._bus.emit(
                events.LastStep,
                step=self._progress.now.step,
                state=ending.state,
                reason=ending.reason,
            )
            self._agreement.exchange()

        if self.ending is not None and self.ending.state == "interrupted":
            # A hook may still end the run for good, after the last evaluation for instance.
            stops = self._agreement.take(Stop, lambda stop: not stop.requeue)
            if stops:
                self.ending = Ending("stopped", stops[0].reason)

    def _find_ending(self) -> Ending | None:
        stops = self._agreement.take(Stop)
        if self._progress.now.step >= self._progress.now.total_steps:
            return Ending("finished", "reached the recipe's duration")
        if not stops:
            return None
        # A run that one hook wants ended for good must not be requeued because another asks.
        stop = min(stops, key=lambda stop: stop.requeue)
        return Ending("interrupted" if stop.requeue else "stopped", stop.reason)
