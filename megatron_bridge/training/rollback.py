"""Takes a run back to one of its checkpoints, and remembers which data to leave out."""

import logging
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from megatron_bridge.checkpoint.manifest import Damaged, Manifest, read_manifest, write_durably
from megatron_bridge.config.errors import InputError
from megatron_bridge.core import events
from megatron_bridge.core.checkpoints import Rollback
from megatron_bridge.data.order import position_of
from megatron_bridge.training.agreement import Evaluate, RollBack, Save
from megatron_bridge.training.restoring import restore
from megatron_bridge.training.run import RunState
from megatron_bridge.training.saving import Saver

_FILE = "rollbacks.json"
_RECORDS = TypeAdapter(list[Rollback])
_log = logging.getLogger(__name__)


def roll_back(run: RunState, saver: Saver, request: RollBack) -> bool:
    """A collective. False if there is no checkpoint to go back to."""
    saver.finish()
    now = run.progress
    earlier = [each for each in run.checkpoints if each.step < request.before]
    later = [each for each in run.checkpoints if request.before <= each.step < now.step]
    run.bus.wake_all()
    with run.bus.phase("load"):
        for target in earlier[::-1] + later:  # failing an earlier one, the oldest that is left
            manifest = run.world.from_main(_read(target.path) if run.world.ranks.is_main else None)
            damage = (
                manifest
                if not isinstance(manifest, Manifest)
                else restore(run, target.path, manifest, rewinding=True)
            )
            if damage is None:
                break
            if run.world.ranks.is_main:
                _log.warning("%s is damaged: %s.", target.path, damage)
        else:
            if earlier or later:  # a failed load has overwritten part of the weights
                raise InputError(
                    f"cannot roll back ({request.reason}): every checkpoint is damaged."
                )
            return False
    run.progress = replace(run.progress, seconds=now.seconds)
    # Later checkpoints go first: killed in between, the run only meets the same trouble again.
    saver.abandon_after(target.step)
    start, stop = (position_of(each.samples, run.skipped_data) for each in (run.progress, now))
    run.rollbacks.append(
        Rollback(
            from_step=now.step,
            to_step=target.step,
            reason=request.reason,
            skipped=(start, stop if request.skip_data else start),
        )
    )
    if run.world.ranks.is_main:
        write_durably(run.recipe.run_dir / _FILE, _RECORDS.dump_json(run.rollbacks, indent=2))
        skipping = f", skipping {now.samples - run.progress.samples} samples" * request.skip_data
        _log.warning(
            "Rolled back from step %d to %d%s: %s", now.step, target.step, skipping, request.reason
        )
    run.agreement.take(Evaluate)
    run.agreement.take(Save)
    run.bus.emit(events.CheckpointLoaded, path=target.path, step=target.step)
    return True


def recall_rollbacks(run: RunState, manifest: Manifest | None) -> None:
    """The file also has those that came after the checkpoint. A collective."""
    path, records = run.recipe.run_dir / _FILE, list[Rollback]()
    if manifest is None:
        if run.world.ranks.is_main:
            path.unlink(missing_ok=True)
        return
    content = run.world.from_main(
        path.read_bytes() if run.world.ranks.is_main and path.exists() else None
    )
    try:
        records = _RECORDS.validate_json(content or "[]")
    except ValueError:
        raise InputError(
            f"{path} is damaged. Delete it to use the checkpoint's own record."
        ) from None
    run.rollbacks = max(records, list(manifest.rollbacks), key=len)


def _read(path: Path) -> Manifest | Damaged:
    try:
        return read_manifest(path)
    except Damaged as damage:
        return damage
