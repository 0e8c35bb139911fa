"""Exports a run's final model. The main rank writes, and the others wait for it."""

import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from megatron_bridge.checkpoint.listing import open_newest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.convert.export import write_export
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.run import Activity
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError, SaveError
from megatron_bridge.threads import in_thread
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import ExportAtEnd
from megatron_bridge.training.state.saving import Saver

_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


def export_requested(
    recipe: Recipe, saver: Saver, agreement: Agreement, world: World, bus: Bus
) -> None:
    """A collective."""
    agreement.exchange()
    if not (exports := dict.fromkeys(each.export for each in agreement.take(ExportAtEnd))):
        return
    progress = saver.progress
    scratch = saver.folder.checkpoints.for_export
    path = progress.checkpoints[-1].path if progress.is_saved else scratch
    patience = 60 * recipe.parallel.distributed_timeout_minutes
    trust_code = getattr(recipe.model, "trust_code", False)
    on_main_rank = functools.partial(_on_main_rank, world, bus.activity, patience)

    def write(moved: Callable[[], None]) -> None:
        for export in exports:
            saver.folder.ownership.check()
            write_export(*open_newest(path), export, moved, trust_code=trust_code)
            place = saver.folder.keep(export.out, moved)
            _log.info("Exported step %d to %s", progress.now.step, place)

    bus.unpause_all()
    on_main_rank(lambda moved: _clear(saver.folder))  # a killed job may have left it
    try:
        if not progress.is_saved:
            saver.save_weights(scratch, {export.weights for export in exports})
        with bus.phase("export"):
            on_main_rank(write)
    finally:
        if world.ranks.is_main:
            _clear(saver.folder)


def _clear(folder: RunFolder) -> None:
    if not folder.ownership.is_lost():
        folder.checkpoints.remove(folder.checkpoints.for_export)
        folder.checkpoints.discard(folder.checkpoints.for_export)


def _on_main_rank(
    world: World, activity: Activity, patience: float, work: Callable[[Callable[[], None]], None]
) -> None:
    """Run `work` in a thread while the ranks poll, so that no collective or watchdog times out.

    To show that it has not hung, `work` must call its argument every `patience` seconds.
    """
    last_move = time.monotonic()

    def moved() -> None:
        nonlocal last_move
        last_move = time.monotonic()

    def poll(done: Future[None]) -> tuple[bool, str | None]:
        """Whether the wait is over, and what went wrong."""
        if not wait([done], _POLL_SECONDS).done:
            is_stuck = time.monotonic() - last_move > patience
            return is_stuck, f"it has not moved in {patience:g} s" if is_stuck else None
        if (error := done.exception()) is None:
            return True, None
        return True, str(error) or type(error).__name__

    done = in_thread("export", work, moved) if world.ranks.is_main else None
    is_over = False
    while not is_over:
        is_over, fault = world.from_main(poll(done) if done else (False, None))
        activity.ticks += 1
    if fault is not None:
        error = done.exception() if done and done.done() else None
        cause = None if isinstance(error, InputError) else error
        raise SaveError(f"the final export failed: {fault}") from cause
