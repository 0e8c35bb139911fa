"""One rank's job when it only loads a checkpoint and evaluates it."""

from contextlib import ExitStack, closing
from types import MappingProxyType

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.sections.base import Split
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.names import metric_prefix
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.garbage_collection import collected_afterwards
from megatron_bridge.placement import Placement
from megatron_bridge.planning.plan import Plan
from megatron_bridge.storage.locations import Location
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.build import build_collator, build_engine, build_feed
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.queries.answerer import Answerer, show_texts
from megatron_bridge.training.queries.early_checks import weights_asked_by
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.starting_weights import CheckpointSource


@collected_afterwards
def run_evaluation(
    plan: Plan,
    placement: Placement,
    checkpoint: tuple[Location, Manifest],
    split: Split,
    samples: int | None,
    names: list[str],
) -> dict[str, float]:
    with connect(plan.recipe, placement) as world, ExitStack() as cleanup:
        feed = cleanup.enter_context(closing(build_feed(plan, world)))
        collator = build_collator(plan, world.device)
        progress, agreement = RunProgress(plan.timeline), Agreement(world)
        folder = RunFolder(plan.recipe.run_dir)
        run = HookRun(plan, world, folder, feed, progress, agreement)
        try:
            source = CheckpointSource(world, *checkpoint)
            # A frozen parameter has no parameter state, so its EMA could not be evaluated.
            trained = source.names_with_states
            engine = build_engine(plan, world, run, cleanup, source, trained=trained)
            progress.now = source.manifest.progress
            asked = [name for hook in plan.hooks.values() for name in weights_asked_by(hook)]
            source.load_states([*names, *asked], engine, plan.hooks, run.bus)
            results: dict[str, float] = {"step": progress.now.step}
            if split in run.split_sizes:
                for name in names:
                    run.request_eval(split=split, samples=samples, weights=name)
            else:
                results |= _evaluate_no_samples(split, agreement, run.bus)
            evaluator = Evaluator(plan, engine, collator, progress, agreement, run.bus)
            answerer = Answerer(plan, engine, progress, agreement, run.bus)
            results |= _carry_out_requests(evaluator, answerer, agreement)
            show_texts(agreement.take_texts(), world.ranks)
            run.announce_end("finished", "evaluated")
        except BaseException as error:
            run.announce_failure(error)
            raise
    return results


def _evaluate_no_samples(split: Split, agreement: Agreement, bus: Bus) -> dict[str, float]:
    """Without data, hooks still need the events in which they question the model."""
    prefix = metric_prefix(split)
    with agreement.logged.prefixed(prefix):
        bus.emit(events.EvalStart, split=split, samples=0)
    agreement.exchange()
    metrics = agreement.take_metrics(prefix)
    bus.emit(events.EvalEnd, split=split, metrics=MappingProxyType(metrics))
    return metrics


def _carry_out_requests(
    evaluator: Evaluator, answerer: Answerer, agreement: Agreement
) -> dict[str, float]:
    """Evaluate and answer until no hook asks for more. Returns the metrics."""
    results: dict[str, float] = {}
    agreement.exchange()
    while True:
        for metrics in evaluator.evaluate_requested():
            results |= metrics
            agreement.exchange()  # a hook may have asked in `EvalEnd`
        if not answerer.answer_requested():
            return results
        results |= agreement.take_metrics()
