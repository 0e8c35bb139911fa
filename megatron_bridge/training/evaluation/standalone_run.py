"""A run that only loads a checkpoint and evaluates it."""

from pathlib import Path

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.sections.base import Split
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.garbage_collection import collected_afterwards
from megatron_bridge.placement import Placement
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.build import assemble
from megatron_bridge.training.evaluation.evaluator import evaluate_requested
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.run import RunState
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
    with connect(plan.recipe, placement) as world:
        run = RunState(plan, world, RunFolder(plan.recipe.run_dir))
        try:
            source = CheckpointSource(run, *checkpoint)
            # An average cannot stand in for a frozen parameter.
            assemble(run, source, trained=source.names_with_states)
            run.progress = source.manifest.progress
            source.load_states(names)
            for name in names:
                HookRun(run).request_eval(split=split, samples=samples, weights=name)
            run.agreement.exchange()
            results = {
                name: value for each in evaluate_requested(run) for name, value in each.items()
            }
            run.end("finished", "evaluated")
        except BaseException as error:
            run.end_after(error)
            raise
        finally:
            run.close()
    return {"step": run.progress.step} | results
