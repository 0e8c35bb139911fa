"""Between two steps: the ranks evaluate, answer, save, roll back or stop, if any asked to."""

from dataclasses import dataclass, field
from types import MappingProxyType

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.run import Run, State
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import (
    Evaluate,
    LogText,
    Query,
    Request,
    RollBack,
    Stop,
)
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.queries.answerer import Answerer, show_texts
from megatron_bridge.training.queries.early_checks import check_built_in_queries
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.rollback import Rollbacks, first_of
from megatron_bridge.training.state.saving import Saver
from megatron_bridge.training.state.steering import steer


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str


@dataclass
class Boundary:
    evaluator: Evaluator
    answerer: Answerer
    saver: Saver
    rollbacks: Rollbacks
    progress: RunProgress
    agreement: Agreement
    run: Run
    bus: Bus
    ending: Ending | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of the latest step."""
    _paused: frozenset[str] = frozenset()
    """The hooks that were not due in the last step."""

    def settle(self, step_metrics: dict[str, float]) -> None:
        """Agree, evaluate, answer, publish the metrics, agree again if anything ran, and save.

        A rollback takes the place of the evaluations, answers and save that have not happened yet.
        """
        if not step_metrics:  # a hook's state that cannot be saved should fail now, not in an hour
            self.saver.snapshots.hooks.encode()
            self.saver.replicas.guard(self.saver.engine)
            check_built_in_queries(self.answerer.plan, self.answerer.engine, self.run)
        self.saver.poll()
        self._agree()
        if self.saver.collect():
            self._agree()
        is_planned = self.progress.is_over or self._is_planned(Evaluate, Query)
        has_planned_text = self._is_planned(LogText)
        results, has_run = self._evaluate_and_answer(is_planned)
        self.progress.is_settled = not (has_run and is_planned)
        if step_metrics or has_run:  # there may be neither before the first step
            self._publish(step_metrics, results)
        if has_run and is_planned:  # without the stop, these requests would wait for the next step
            self._agree()
        elif self.ending is not None and not has_planned_text:
            self.saver.pending.woken = self._paused
        if requests := self.agreement.take(RollBack):
            self._roll_back(requests)
        self.progress.is_settled = True
        if self.ending is not None:
            self._answer_late_queries()
        steer(self.saver.snapshots.feed, self.progress, self.agreement)
        self.saver.act(self.metrics, is_last=self.ending is not None)
        self.saver.pending.release()

    def _is_planned(self, *kinds: type[Request]) -> bool:
        """Whether an unbroken run would have such a request too."""
        agreed = self.agreement.agreed
        return any(isinstance(each, kinds) and each.event != "LastStep" for each in agreed)

    def _evaluate_and_answer(self, is_planned: bool) -> tuple[dict[str, float], bool]:
        """Each may ask for the other. Returns the evaluations' metrics, and whether either ran."""
        results: dict[str, float] = {}
        has_answered = False
        while True:
            if not self.agreement.holds(RollBack):
                for metrics in self.evaluator.evaluate_requested():
                    results |= metrics
                    self._agree()
            if not self.answerer.answer_requested(is_planned=is_planned):
                return results, has_answered or bool(results)
            has_answered = True
            self._agree()

    def _answer_late_queries(self) -> None:
        """A stop that is asked for in `MetricsReady` brings `LastStep` after the metrics.

        An unbroken run lacks what hooks log in these answers, so it must not reach the next job.
        """
        agreement = self.agreement
        if not any(isinstance(e, Query) and e.event == "LastStep" for e in agreement.agreed):
            return
        deferred: list[Request] = [
            *agreement.take(Query, lambda each: each.event != "LastStep"),
            *agreement.take(LogText),
            *agreement.take(Evaluate),
        ]
        tallies, agreement.tallies = agreement.tallies, {}
        self.answerer.answer_requested(is_planned=False)
        self.metrics = self.metrics | agreement.take_metrics()
        show_texts(agreement.take_texts(), self.run.ranks)
        agreement.take(Evaluate)
        agreement.agreed += deferred
        agreement.tallies = tallies

    def _roll_back(self, requests: list[RollBack]) -> None:
        if self.rollbacks.roll_back(requests):
            self.metrics = {}
            if self.ending is not None and self.ending.state == "finished":
                self.ending, self._paused = None, frozenset()
                self.saver.pending.stoppers, self.saver.pending.woken = set(), frozenset()
        elif self.run.ranks.is_main:
            reason = f"{first_of(requests).reason}, and there is no checkpoint to roll back to"
            self.agreement.ask(Stop(reason, requeue=False))
        self._agree()

    def _publish(self, step_metrics: dict[str, float], results: dict[str, float]) -> None:
        progress = self.progress.now
        counters = {"step": progress.step, "samples": progress.samples, "tokens": progress.tokens}
        self.metrics = counters | step_metrics | self.agreement.take_metrics() | results
        if texts := self.agreement.take_texts():  # a hook that is not due would never see them
            self.bus.unpause_all()
        metrics, shown = MappingProxyType(self.metrics), MappingProxyType(texts)
        self.bus.emit(events.MetricsReady, step=progress.step, metrics=metrics, texts=shown)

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
