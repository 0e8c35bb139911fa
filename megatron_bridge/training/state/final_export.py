"""The act of exporting a run's final model. The main rank writes, and the others wait for it."""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from megatron_bridge.checkpoint.listing import PARTIAL, open_newest
from megatron_bridge.convert.export import ExportRequest, write_export
from megatron_bridge.errors import InputError, SaveError
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.saving import Saver

_SCRATCH = ".weights-to-export"
_POLL_SECONDS = 0.1

_log = logging.getLogger(__name__)


def export_requested(run: RunState, saver: Saver) -> None:
    """A collective, if any hook has asked for an export."""
    if not (exports := dict.fromkeys(run.agreement.take(ExportRequest))):
        return
    is_main, scratch = run.world.ranks.is_main, run.recipe.run_dir / _SCRATCH
    is_saved = bool(run.checkpoints) and run.checkpoints[-1].step == run.progress.step
    path = run.checkpoints[-1].path if is_saved else scratch
    run.bus.wake_all()
    _on_main_rank(run, lambda moved: _clear(scratch))  # of what a killed job left
    try:
        if not is_saved:
            saver.save_weights(scratch, {export.weights for export in exports})

        def write(moved: Callable[[], None]) -> None:
            for export in exports:
                write_export(*open_newest(path), export, moved)
                _log.info("Exported step %d to %s", run.progress.step, export.out)

        with run.bus.phase("export"):
            _on_main_rank(run, write)
    finally:
        if is_main:
            _clear(scratch)


def _clear(scratch: Path) -> None:
    for each in (scratch, f"{scratch}{PARTIAL}"):
        shutil.rmtree(each, ignore_errors=True)


def _on_main_rank(run: RunState, work: Callable[[Callable[[], None]], None]) -> None:
    """The ranks keep meeting meanwhile, so neither a collective nor the watchdog times out.

    In their place, `work` must call its argument once in each `distributed_timeout_minutes`.
    """
    errors: list[BaseException] = []
    patience, last_move = 60 * run.recipe.parallel.distributed_timeout_minutes, time.monotonic()

    def moved() -> None:
        nonlocal last_move
        last_move = time.monotonic()

    def guarded() -> None:
        try:
            work(moved)
        except BaseException as error:
            errors.append(error)

    def look() -> tuple[bool, str | None]:
        thread.join(_POLL_SECONDS)
        if not thread.is_alive():
            return True, next((str(each) or type(each).__name__ for each in errors), None)
        is_stuck = time.monotonic() - last_move > patience
        return is_stuck, f"it has not moved in {patience:g} s" if is_stuck else None

    thread, is_over = threading.Thread(target=guarded, name="export", daemon=True), False
    if run.world.ranks.is_main:
        thread.start()
    while not is_over:
        is_over, fault = run.world.from_main(look() if run.world.ranks.is_main else (False, None))
        run.bus.activity.ticks += 1
    if fault is not None:
        cause = next((each for each in errors if not isinstance(each, InputError)), None)
        raise SaveError(f"the final export failed: {fault}") from cause
