"""Between two steps, where the ranks act together on what any of them asked for."""

from dataclasses import dataclass
from types import MappingProxyType

from megatron_bridge.config.sections import Split
from megatron_bridge.core import events
from megatron_bridge.core.run import State
from megatron_bridge.training.agreement import Evaluate, Stop
from megatron_bridge.training.evaluation import evaluate
from megatron_bridge.training.run import RunState


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str


class Boundary:
    def __init__(self, run: RunState) -> None:
        self.ending: Ending | None = None
        self.metrics: dict[str, float] = {}
        """Of the latest step."""
        self._run = run

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, publish the step's metrics, and agree again if anything ran."""
        run, progress = self._run, self._run.progress
        self._agree()
        results = self._evaluate()
        if not step_metrics and not results:  # before the first step
            return
        counters = {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}
        self.metrics = counters | step_metrics | run.agreement.take_metrics() | results
        run.bus.emit(
            events.MetricsReady, step=progress.step, metrics=MappingProxyType(self.metrics)
        )
        if results:
            self._agree()

    def _agree(self) -> None:
        run = self._run
        run.agreement.exchange()
        if self.ending is None and (ending := self._find_ending()):
            self.ending = ending
            run.bus.wake_all()
            run.bus.emit(
                events.LastStep, step=run.progress.step, state=ending.state, reason=ending.reason
            )
            run.agreement.exchange()

    def _find_ending(self) -> Ending | None:
        stops = self._run.agreement.take(Stop)
        if self._run.progress.step >= self._run.progress.total_steps:
            return Ending("finished", "reached the recipe's duration")
        if not stops:
            return None
        # A run that one hook wants ended for good must not be requeued because another asks.
        stop = min(stops, key=lambda stop: stop.requeue)
        return Ending("interrupted" if stop.requeue else "stopped", stop.reason)

    def _evaluate(self) -> dict[str, float]:
        """Requests for one split merge into the largest, so none can repeat forever."""
        results: dict[str, float] = {}
        done: dict[Split, int] = {}
        while requests := self._run.agreement.take(Evaluate):
            for split in dict.fromkeys(request.split for request in requests):
                samples = max(request.samples for request in requests if request.split == split)
                if samples > done.get(split, 0):
                    done[split] = samples
                    self._run.bus.wake_all()
                    results |= evaluate(self._run, Evaluate(split, samples))
                    self._agree()
        return results
