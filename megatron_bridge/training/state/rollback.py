"""Rolls a run back to one of its checkpoints, and records which data to skip."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.run_folder import ROLLBACKS, format_rollbacks, parse_rollbacks
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.progress import Rollback, SavedCheckpoint
from megatron_bridge.data.order import position_of
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError
from megatron_bridge.storage.durable import write_durably
from megatron_bridge.training.agreement import Agreement
from megatron_bridge.training.requests import Evaluate, RollBack, Save
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.resume import load_checkpoint
from megatron_bridge.training.state.saving import Saver
from megatron_bridge.training.state.snapshot import Snapshots

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollbacks:
    """Its methods are collectives."""

    run_dir: Path
    snapshots: Snapshots
    saver: Saver
    progress: RunProgress
    agreement: Agreement
    world: World
    bus: Bus

    def load(self, manifest: Manifest | None) -> None:
        """Read the earlier jobs' rollbacks. The file also has those made after the checkpoint."""
        path, is_main = self.run_dir / ROLLBACKS, self.world.ranks.is_main
        if manifest is None:
            if is_main:
                path.unlink(missing_ok=True)
            return
        content = self.world.from_main(path.read_bytes() if is_main and path.exists() else None)
        in_file, in_checkpoint = parse_rollbacks(path, content), list(manifest.rollbacks)
        self.progress.rollbacks = max(in_file, in_checkpoint, key=len)

    def roll_back(self, request: RollBack) -> bool:
        """Returns False if there is no checkpoint to go back to."""
        self.saver.finish()
        progress, left = self.progress, self.progress.now
        earlier = [each for each in progress.checkpoints if each.step < request.before]
        later = [each for each in progress.checkpoints if request.before <= each.step < left.step]
        self.bus.unpause_all()
        with self.bus.phase("load"):
            if not (earlier or later):
                return False
            # Without an earlier one, the oldest that is left.
            target = self._restore_first(earlier[::-1] + later, request.reason)
        progress.now = replace(progress.now, seconds=left.seconds)
        # Remove later checkpoints first: a run killed here then only repeats the same steps.
        self.saver.abandon_after(target.step)
        start = progress.data_position
        stop = position_of(left.samples, progress.skipped_data) if request.skip_data else start
        reason, skipped = request.reason, (start, stop)
        record = Rollback(from_step=left.step, to_step=target.step, reason=reason, skipped=skipped)
        progress.rollbacks.append(record)
        if self.world.ranks.is_main:
            write_durably(self.run_dir / ROLLBACKS, format_rollbacks(progress.rollbacks))
            what = f"from step {left.step} to {target.step}"
            if request.skip_data:
                what += f", skipping {left.samples - progress.now.samples} samples"
            _log.warning("Rolled back %s: %s", what, reason)
        self.agreement.take(Evaluate)
        self.agreement.take(Save)
        self.bus.emit(events.CheckpointLoaded, path=target.path, step=target.step)
        return True

    def _restore_first(self, candidates: list[SavedCheckpoint], reason: str) -> SavedCheckpoint:
        is_main = self.world.ranks.is_main
        for target in candidates:
            loaded = load_checkpoint(target.path, self.snapshots, self.world, rewinding=True)
            if isinstance(loaded, Manifest):
                return target
            if is_main:
                _log.warning("%s is damaged: %s.", target.path, loaded)
        # A failed load has overwritten part of the weights, so the run cannot go on.
        raise InputError(f"cannot roll back ({reason}): every checkpoint is damaged.")
