"""One rank's job when it only loads a checkpoint and evaluates it."""

from contextlib import ExitStack, closing
from pathlib import Path

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.sections.base import Split
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.garbage_collection import collected_afterwards
from megatron_bridge.placement import Placement
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.build import build_collator, build_engine, build_feed
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.starting_weights import CheckpointSource


@collected_afterwards
def run_evaluation(
    plan: Plan,
    placement: Placement,
    checkpoint: tuple[Path, Manifest],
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
            source.load_states(names, engine, plan.hooks, run.bus)
            for name in names:
                run.request_eval(split=split, samples=samples, weights=name)
            agreement.exchange()
            results: dict[str, float] = {"step": progress.now.step}
            evaluator = Evaluator(plan, engine, collator, progress, agreement, run.bus)
            for metrics in evaluator.evaluate_requested():
                results |= metrics
            run.announce_end("finished", "evaluated")
        except BaseException as error:
            run.announce_failure(error)
            raise
    return results
