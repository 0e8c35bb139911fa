"""Takes a run back to one of its checkpoints, and remembers which data to leave out."""

import logging
from dataclasses import replace

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import ROLLBACKS, format_rollbacks, parse_rollbacks
from megatron_bridge.core import events
from megatron_bridge.core.progress import Rollback
from megatron_bridge.data.order import position_of
from megatron_bridge.errors import InputError
from megatron_bridge.storage.durable import write_durably
from megatron_bridge.training.agreement import Evaluate, RollBack, Save
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.restoring import manifest_or_damage, restore
from megatron_bridge.training.state.saving import Saver

_log = logging.getLogger(__name__)


def roll_back(run: RunState, saver: Saver, request: RollBack) -> bool:
    """A collective. False if there is no checkpoint to go back to."""
    saver.finish()
    now, is_main = run.progress, run.world.ranks.is_main
    earlier = [each for each in run.checkpoints if each.step < request.before]
    later = [each for each in run.checkpoints if request.before <= each.step < now.step]
    run.bus.wake_all()
    with run.bus.phase("load"):
        for target in earlier[::-1] + later:  # failing an earlier one, the oldest that is left
            manifest = run.world.from_main(manifest_or_damage(target.path) if is_main else None)
            damage = (
                manifest
                if not isinstance(manifest, Manifest)
                else restore(run, target.path, manifest, rewinding=True)
            )
            if damage is None:
                break
            if is_main:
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
    if is_main:
        write_durably(run.recipe.run_dir / ROLLBACKS, format_rollbacks(run.rollbacks))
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
    path, is_main = run.recipe.run_dir / ROLLBACKS, run.world.ranks.is_main
    if manifest is None:
        if is_main:
            path.unlink(missing_ok=True)
        return
    content = run.world.from_main(path.read_bytes() if is_main and path.exists() else None)
    run.rollbacks = max(parse_rollbacks(path, content), list(manifest.rollbacks), key=len)
