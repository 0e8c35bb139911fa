"""One rank's run from connecting to leaving, however it ends."""

import logging
import traceback
from contextlib import closing
from dataclasses import replace

from megatron_bridge.checkpoint.run_folder import RunFolder, read_status
from megatron_bridge.config.sections.train import NumericChecksConfig
from megatron_bridge.core import events
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.errors import InputError, ending_by, mark_as_echo
from megatron_bridge.garbage_collection import collected_afterwards
from megatron_bridge.hooks.fault_tolerance.numeric_checks import NumericChecks
from megatron_bridge.placement import Placement
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.boundary import Boundary
from megatron_bridge.training.build import assemble
from megatron_bridge.training.loop import train
from megatron_bridge.training.result import Result, already_finished
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.final_export import export_requested
from megatron_bridge.training.state.restoring import find_checkpoints, resume
from megatron_bridge.training.state.rollback import recall_rollbacks
from megatron_bridge.training.state.saving import Saver
from megatron_bridge.training.state.starting_weights import (
    PretrainedSource,
    StartingWeights,
    open_source,
)
from megatron_bridge.training.step import Step

_log = logging.getLogger(__name__)


@collected_afterwards
def fit(plan: Plan, placement: Placement) -> Result:
    recipe = plan.recipe
    if recipe.numeric_checks != NumericChecksConfig():
        checks = {"numeric_checks": NumericChecks(checks=recipe.numeric_checks)}
        plan = replace(plan, hooks=plan.hooks | checks)
    with (
        plan.corpus.read_by_workers(recipe.data.workers),
        connect(recipe, placement) as world,
        closing(RunFolder(recipe.run_dir)) as folder,
    ):
        if holder := world.from_main(folder.claim() if world.ranks.is_main else None):
            raise InputError(
                f"{recipe.run_dir} is in use by {holder}. "
                "Wait for that job to end, or choose another run_dir."
            )
        run = RunState(plan, world, folder)
        saver = Saver(run)
        try:
            result = _build_and_train(run, saver)
            run.end(result.state, result.reason)
        except BaseException as error:
            _record(error, run)
            run.end_after(error)
            saver.close(at_once=isinstance(error, KeyboardInterrupt))
            raise
        finally:
            run.close()
        saver.close(at_once=False)
        world.gather_objects(None)  # no rank returns before the folder is complete
    return result


def _build_and_train(run: RunState, saver: Saver) -> Result:
    recipe, folder, is_main = run.recipe, run.folder, run.world.ranks.is_main
    _check_same_data(run)
    checkpoints = find_checkpoints(run)
    source = None if checkpoints else _starting_weights(run)
    assemble(run, source, resuming=bool(checkpoints))
    step = Step(run)
    manifest = resume(run, checkpoints) if checkpoints else None
    recall_rollbacks(run, manifest)
    if manifest is not None:
        if run.progress.step >= run.progress.total_steps:
            result = already_finished(run.progress, dict(manifest.metrics), recipe.run_dir)
            if is_main and read_status(recipe.run_dir).get("state") != result.state:
                folder.begin(
                    run.plan.recipe_file(), result.step
                )  # it was killed after its last save
                folder.write_status(result.state, result.step, result.reason)
            return result
    elif is_main and read_status(recipe.run_dir):
        _log.warning(
            "%s holds an earlier attempt with no checkpoint. Starting again.", recipe.run_dir
        )
    for note in run.plan.corpus.notes if is_main else ():
        _log.warning("%s", note)
    if is_main and source is not None:
        _log.info("Starting from the weights of %s", source.path)
    folder.begin(run.plan.recipe_file(), run.progress.step)
    run.world.reseed(derive_seed(recipe.seed, "train start", run.progress.step))
    run.agreement.set_clock(run.progress.seconds)
    boundary = Boundary(run, saver)
    with closing(step):
        ending = train(run, step, boundary, resumed=bool(checkpoints))
    if ending.state != "interrupted":
        export_requested(run, saver)
    run.bus.emit(events.LoopEnd)
    if is_main:
        folder.write_status(ending.state, run.progress.step, ending.reason)
    return Result(
        state=ending.state,
        reason=ending.reason,
        progress=run.progress,
        metrics=boundary.metrics,
        directory=recipe.run_dir,
    )


def _starting_weights(run: RunState) -> StartingWeights | None:
    recipe = run.recipe
    if recipe.init_from is not None:
        return open_source(run, recipe.init_from)
    if recipe.model.pretrained and recipe.model.load_weights:
        return PretrainedSource(run, recipe.model.pretrained)
    return None


def _check_same_data(run: RunState) -> None:
    """Nodes may have copies of their own. A collective."""
    corpus = run.plan.corpus
    digests = run.world.gather_objects(
        derive_seed(corpus.tokenizer.fingerprint, str(corpus.fingerprints))
    )
    if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"rank {odd[0]} has other data or another tokenizer than rank 0. "
            "Give every node the same files, and build a Python dataset the same on every rank."
        )


def _record(error: BaseException, run: RunState) -> None:
    """Whichever rank fails first writes this, since the main one may be stuck waiting for it."""
    (state, reason), step = ending_by(error), run.progress.step
    if state == "interrupted":
        run.folder.write_status(state, step, reason)
    elif run.folder.has_begun or not isinstance(error, InputError):
        details = f"rank {run.world.ranks.rank}\n{''.join(traceback.format_exception(error))}"
        if not run.folder.record_failure(run.job, step, reason, details):
            mark_as_echo(error)
