"""Rolls a run back to one of its checkpoints, and records what outlasts the rollback."""

import logging
from dataclasses import dataclass, replace

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Damaged, Manifest
from megatron_bridge.checkpoint.run_folder import ROLLBACKS, RunFolder, read_rollbacks
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.progress import Rollback, SavedCheckpoint
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError
from megatron_bridge.storage.locations import Location
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import Delete, Evaluate, RollBack, Save, Stop
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.resume import load_checkpoint, share_manifest
from megatron_bridge.training.state.saving import Saver
from megatron_bridge.training.state.snapshot import Snapshots
from megatron_bridge.training.state.steering import steer

_log = logging.getLogger(__name__)


def first_of(requests: list[RollBack]) -> RollBack:
    return min(requests, key=lambda each: (each.before, not each.skip_data))


@dataclass(frozen=True)
class Rollbacks:
    """Its methods are collectives."""

    folder: RunFolder
    snapshots: Snapshots
    saver: Saver
    progress: RunProgress
    agreement: Agreement
    world: World
    bus: Bus

    def resume(self, path: Location, manifest: Manifest) -> None:
        """Add to a loaded checkpoint the rollbacks that were made after it was saved."""
        is_main = self.world.ranks.is_main
        self.saver.deleter.follow(manifest)
        if kept := self.world.from_main(listing.kept_by_rollback(path) if is_main else None):
            loaded = share_manifest(kept, self.world)
            if isinstance(loaded, Manifest):
                loaded = self.snapshots.restore_kept(kept, loaded) or loaded
            if isinstance(loaded, Manifest):
                manifest = loaded
                self.snapshots.feed.follow_rollback(loaded)
            elif is_main:
                _log.warning("%s is damaged: %s. Going on without it.", kept, loaded)
        self.saver.pending.load(manifest.pending)
        in_file = self.world.from_main(self._read_file() if is_main else [])
        self.progress.rollbacks = max(in_file, list(manifest.rollbacks), key=len)

    def roll_back(self, requests: list[RollBack]) -> bool:
        """Carry out the one that goes furthest. Returns False if there is no checkpoint for it."""
        request = first_of(requests)
        progress, left, agreement = self.progress, self.progress.now, self.agreement
        self.saver.finish()
        agreement.exchange()
        self.saver.deleter.prune_before_rollback(agreement.take(Delete))
        # An unbroken run would not have the checkpoints that stops have left.
        choices = [each for each in progress.checkpoints if not each.due_to_stop]
        earlier = [each for each in choices if each.step < request.before]
        later = [each for each in choices if request.before <= each.step < left.step]
        feed = self.snapshots.feed
        data_left = feed.order.anchor(left.samples, progress.skipped_data)
        self.bus.unpause_all()
        with self.bus.phase("load"):
            if not (earlier or later):
                return False
            # Without an earlier one, the oldest that is left.
            target, manifest = self._restore_first(earlier[::-1] + later, request.reason)
        progress.now = replace(progress.now, seconds=left.seconds)
        # Remove later checkpoints first: a run killed here then only repeats the same steps.
        self.saver.deleter.abandon_after(target.step)
        self.saver.deleter.follow(manifest)
        start = feed.order.position(progress.now.samples, progress.skipped_data)
        stop = data_left.start if request.skip_data else start
        reason, skipped = request.reason, (start, stop)
        record = Rollback(from_step=left.step, to_step=target.step, reason=reason, skipped=skipped)
        progress.rollbacks.append(record)
        if request.skip_data:
            feed.catch_up(progress.now.samples, progress.skipped_data, data_left)
        agreement.take(Evaluate)
        agreement.take(Save)
        agreement.take_metrics()
        self.saver.pending.restore_metrics(manifest.pending)
        self.saver.pending.rewind_queries(manifest.pending)
        askers = {each.hook for each in requests}
        self.saver.pending.rewind_rates(manifest.pending, target.step, askers)
        self.saver.pending.rewind_steering(manifest.pending, target.step, askers)
        steer(feed, progress, agreement)
        self._record(target.path, manifest)
        if self.world.ranks.is_main:
            what = f"from step {left.step} to {target.step}"
            if request.skip_data:
                what += f", skipping {left.samples - progress.now.samples} samples"
            _log.warning("Rolled back %s: %s", what, reason)
        progress.is_settled = False
        self.bus.emit(events.CheckpointLoaded, path=target.path, step=target.step)
        return True

    def _read_file(self) -> list[Rollback]:
        try:
            return read_rollbacks(self.folder.path)
        except InputError:
            _log.warning("%s is damaged. Using the checkpoint's own record.", ROLLBACKS)
            return []

    def _record(self, target: Location, manifest: Manifest) -> None:
        """Save what differs from the checkpoint, for a job that resumes from there."""
        rollbacks, is_main = self.progress.rollbacks, self.world.ranks.is_main
        stops = self.agreement.take(Stop)  # they are for this job
        spans, kept = self.snapshots.take_kept(manifest, self.saver.pending.record())
        self.agreement.agreed += stops
        feed = self.snapshots.feed.state_dict(self.progress.now.samples, self.progress.skipped_data)
        kept = kept.model_copy(update={"feed": feed})
        if not self.world.from_main(is_main and target.is_symlink()):  # or it is another run's
            self.saver.write(listing.rollback_path(target, len(rollbacks)), spans, kept)
        if is_main:
            self.folder.write_rollbacks(rollbacks)

    def _restore_first(
        self, candidates: list[SavedCheckpoint], reason: str
    ) -> tuple[SavedCheckpoint, Manifest]:
        for target in candidates:
            loaded = load_checkpoint(target.path, self.snapshots, self.world, rewinding=True)
            if not isinstance(loaded, Damaged):
                return target, loaded
            if self.world.ranks.is_main:
                _log.warning("%s is damaged: %s.", target.path, loaded)
        # A failed load has overwritten part of the weights, so the run cannot go on.
        raise InputError(f"cannot roll back ({reason}): every checkpoint is damaged.")
