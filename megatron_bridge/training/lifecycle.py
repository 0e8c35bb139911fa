"""One rank's job from connecting to leaving: wires the parts together, and handles the ending."""

import logging
import traceback
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from megatron_bridge.checkpoint.remote.run_folder import open_run_folder
from megatron_bridge.checkpoint.run_folder import RunFolder, read_status
from megatron_bridge.config.sections.train import NumericChecksConfig
from megatron_bridge.convert.huggingface.generation_config import stop_ids
from megatron_bridge.core import events
from megatron_bridge.data.loading.loader import Loader
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError, final_state_after, full_disk_error, mark_as_secondary
from megatron_bridge.garbage_collection import collected_afterwards
from megatron_bridge.hooks.fault_tolerance.numeric_checks import NumericChecks
from megatron_bridge.notices import as_plain_text
from megatron_bridge.placement import Placement
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.boundary import Boundary
from megatron_bridge.training.build import build_collator, build_engine, build_feed
from megatron_bridge.training.evaluation.evaluator import Evaluator
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.loop import train
from megatron_bridge.training.queries.answerer import Answerer
from megatron_bridge.training.result import Result, already_finished
from megatron_bridge.training.start_checks import (
    check_fits_in_ram,
    check_newest_checkpoint,
    check_same_data,
    claim_folder,
)
from megatron_bridge.training.state.branching import load_trunk, with_agreed_trunk
from megatron_bridge.training.state.final_export import export_requested
from megatron_bridge.training.state.generation_settings import (
    inherited_settings,
    with_generation_config,
)
from megatron_bridge.training.state.pending import PendingWork
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.resume import find_checkpoints, resume
from megatron_bridge.training.state.rollback import Rollbacks
from megatron_bridge.training.state.saving import Saver
from megatron_bridge.training.state.snapshot import Snapshots
from megatron_bridge.training.state.starting_weights import open_starting_weights
from megatron_bridge.training.step import Step
from megatron_bridge.training.stop_check import StopCheck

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
        closing(open_run_folder(recipe)) as folder,
    ):
        check_fits_in_ram(plan, world)
        claim_folder(folder, world)
        check_newest_checkpoint(plan, world)
        plan = with_agreed_trunk(plan, world)
        inherited = inherited_settings(recipe, world)
        plan = with_generation_config(plan, inherited)
        with ExitStack() as cleanup:
            result = _Job(plan, world, folder, cleanup).run(stop_ids(inherited or {}))
        world.barrier()  # no rank returns before the folder is complete
    return result


class _Job:
    def __init__(self, plan: Plan, world: World, folder: RunFolder, cleanup: ExitStack) -> None:
        self._plan, self._world, self._folder, self._cleanup = plan, world, folder, cleanup
        self._feed = cleanup.enter_context(closing(build_feed(plan, world)))
        self._collator = build_collator(plan, world.device)
        self._progress, self._agreement = RunProgress(plan.timeline), Agreement(world)
        self._run = HookRun(plan, world, folder, self._feed, self._progress, self._agreement)

    def run(self, stop_tokens: list[int]) -> Result:
        try:
            result = self._build_and_train(stop_tokens)
            self._run.announce_end(result.state, result.reason)
        except BaseException as error:
            plain = full_disk_error(error, self._folder.path)
            # Before the run has begun, a failing main rank removes the folder itself.
            is_lost = self._folder.has_begun and self._folder.ownership.is_lost()
            if is_lost and isinstance(error, Exception):
                plain = self._folder.ownership.loss()
            self._record(plain or error)
            self._run.announce_failure(plain or error)
            if plain:
                raise plain from error
            raise
        return result

    def _build_and_train(self, stop_tokens: list[int]) -> Result:
        """`stop_tokens` are those of the model that the run started from."""
        plan, world, folder, bus = self._plan, self._world, self._folder, self._run.bus
        progress, agreement, run_dir = self._progress, self._agreement, plan.recipe.run_dir
        check_same_data(plan, world)
        found = find_checkpoints(folder, world)
        trunk = None if found else plan.ancestry.trunk
        resuming = bool(found or trunk)
        source = None if resuming else open_starting_weights(plan, world)
        engine = build_engine(plan, world, self._run, self._cleanup, source, resuming=resuming)
        fewest, prefetch = engine.pipeline.fewest_microbatches, plan.recipe.data.prefetch
        batch_size = plan.timeline.batch_size
        loader = Loader(self._feed, self._collator, world.ranks, batch_size, fewest, prefetch)
        step = Step(plan, engine, loader, progress, agreement, bus)
        evaluator = Evaluator(plan, engine, self._collator, progress, agreement, bus)
        answerer = Answerer(plan, engine, progress, agreement, bus)
        snapshots = Snapshots(plan, engine, self._feed, progress, bus)
        pending, replicas = PendingWork(plan, engine, agreement), self._run.replicas
        saver = Saver(folder, engine, snapshots, pending, replicas, progress, agreement, bus)
        self._cleanup.push(saver.close)
        rollbacks = Rollbacks(folder, snapshots, saver, progress, agreement, world, bus)
        boundary = Boundary(
            evaluator, answerer, saver, rollbacks, progress, agreement, self._run, bus
        )

        if found:
            path, manifest = resume(found, snapshots, progress, plan, engine, bus, folder)
            rollbacks.resume(path, manifest)
            bus.emit(events.CheckpointLoaded, path=path, step=progress.now.step)
            if progress.is_over:
                return self._already_finished(saver, dict(manifest.metrics))
        elif trunk:
            load_trunk(trunk, rollbacks, plan, engine)
            bus.emit(events.CheckpointLoaded, path=trunk.path, step=progress.now.step)
        never_stops = StopCheck(plan, engine, stop_tokens).warning()
        if world.ranks.is_main:
            folder.write_rollbacks(progress.rollbacks)
            if not found and read_status(folder.home):
                _log.warning(
                    "%s holds an earlier attempt with no checkpoint. Starting again.", folder.home
                )
            for note in plan.corpus.notes:
                _log.warning("%s", note)
            if never_stops:
                _log.warning("%s", as_plain_text(never_stops))
            if source is not None:
                _log.info("Starting from %s", source)

        folder.begin(plan.recipe_file(), progress.now.step)
        if world.ranks.is_main:
            folder.write_parent(plan.ancestry.parent)
        world.reseed(derive_seed(plan.recipe.seed, "train start", progress.now.step))
        agreement.set_clock(progress.now.seconds)
        with closing(loader):
            ending = train(step, boundary, progress, bus, resumed=resuming)
        if ending.state != "interrupted":
            export_requested(plan.recipe, saver, agreement, world, bus)
        bus.emit(events.LoopEnd)
        folder.end(ending.state, progress.now.step, ending.reason, world.ranks)
        return Result(
            state=ending.state,
            reason=ending.reason,
            progress=progress.now,
            metrics=boundary.metrics,
            directory=run_dir,
        )

    def _already_finished(self, saver: Saver, metrics: dict[str, float]) -> Result:
        folder, world = self._folder, self._world
        result = already_finished(self._progress.now, metrics, folder.path)
        status = world.from_main(read_status(folder.home) if world.ranks.is_main else {})
        if status.get("state") != result.state:
            # The job before was killed after its last save, perhaps while it was exporting.
            folder.begin(self._plan.recipe_file(), result.step)
            saver.pending.release()
            export_requested(self._plan.recipe, saver, self._agreement, world, self._run.bus)
            folder.end(result.state, result.step, result.reason, world.ranks)
        return result

    def _record(self, error: BaseException) -> None:
        """The first rank to fail writes this, since the main one may be stuck waiting for it."""
        state, reason = final_state_after(error)
        folder, step = self._folder, self._progress.now.step
        if state == "interrupted":
            with suppress(InputError):  # the folder is not ours
                folder.write_status(state, step, reason)
        elif folder.has_begun or not isinstance(error, InputError):
            details = f"rank {self._world.ranks.rank}\n{''.join(traceback.format_exception(error))}"
            if not folder.record_failure(self._run.job, step, reason, details):
                mark_as_secondary(error)
