"""Between two steps, where the ranks act together on what any of them asked for."""

from dataclasses import dataclass
from types import MappingProxyType

from megatron_bridge.core import events
from megatron_bridge.core.run import State
from megatron_bridge.training.agreement import Delete, RollBack, Stop
from megatron_bridge.training.evaluation.evaluator import evaluate_requested
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.rollback import roll_back
from megatron_bridge.training.state.saving import Saver


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str


class Boundary:
    def __init__(self, run: RunState, saver: Saver) -> None:
        self.ending: Ending | None = None
        self.metrics: dict[str, float] = {}
        """Of the latest step."""
        self._run, self._saver = run, saver

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, publish the step's metrics, agree again if anything ran, and save.

        A rollback takes the place of the evaluations and the save that have not happened yet.
        """
        agreement = self._run.agreement
        if not step_metrics:  # a state that cannot be saved should show now, not in an hour
            self._saver.hook_states()
        self._saver.poll()
        self._agree()
        if self._saver.collect():
            self._agree()
        results: dict[str, float] = {}
        for metrics in () if agreement.holds(RollBack) else evaluate_requested(self._run):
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
        run = self._run
        if roll_back(run, self._saver, request):
            # Above all the deletions, which were asked for in view of checkpoints that are gone.
            run.agreement.exchange()
            run.agreement.take(Delete)
            self.metrics = {}
            if self.ending is not None and self.ending.state == "finished":
                self.ending = None
        elif run.world.ranks.is_main:
            reason = f"{request.reason}, and there is no checkpoint to roll back to"
            run.agreement.ask(Stop(reason, requeue=False))
        self._agree()

    def _publish(self, step_metrics: dict[str, float], results: dict[str, float]) -> None:
        run, progress = self._run, self._run.progress
        counters = {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}
        self.metrics = counters | step_metrics | run.agreement.take_metrics() | results
        run.bus.emit(
            events.MetricsReady, step=progress.step, metrics=MappingProxyType(self.metrics)
        )

    def _agree(self) -> None:
        run = self._run
        run.agreement.exchange()
        if (
            self.ending is None
            and not run.agreement.holds(RollBack)
            and (ending := self._find_ending())
        ):
            self.ending = ending
            run.bus.wake_all()
            run.bus.emit(
                events.LastStep, step=run.progress.step, state=ending.state, reason=ending.reason
            )
            run.agreement.exchange()

        if self.ending is not None and self.ending.state == "interrupted":
            for stop in run.agreement.take(Stop, lambda stop: not stop.requeue)[:1]:
                self.ending = Ending("stopped", stop.reason)  # from an evaluation, say

    def _find_ending(self) -> Ending | None:
        stops = self._run.agreement.take(Stop)
        if self._run.progress.step >= self._run.progress.total_steps:
            return Ending("finished", "reached the recipe's duration")
        if not stops:
            return None
        # A run that one hook wants ended for good must not be requeued because another asks.
        stop = min(stops, key=lambda stop: stop.requeue)
        return Ending("interrupted" if stop.requeue else "stopped", stop.reason)
