"""Saves checkpoints, in the background or not. Hooks decide when."""

from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Manifest, Pending
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.checkpoint.writing import StagingBuffer, write_checkpoint
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.saved_state import WEIGHTS, state_key
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import SaveError
from megatron_bridge.storage.locations import Location
from megatron_bridge.threads import in_thread
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import Delete, FolderLost, Save, SaveDone
from megatron_bridge.training.replicas import ReplicaCheck
from megatron_bridge.training.state.deleting import Deleter, is_pruning
from megatron_bridge.training.state.pending import PendingWork
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.snapshot import Snapshots

# After an error, how long to wait for a save that is under way.
_LAST_CHANCE_SECONDS = 60.0


@dataclass(frozen=True)
class _Write:
    path: Location
    manifest: Manifest
    done: Future[None]


@dataclass
class Saver:
    """At most one save is under way. All ranks make the same calls, in the same order."""

    folder: RunFolder
    engine: Engine
    snapshots: Snapshots
    pending: PendingWork
    replicas: ReplicaCheck
    progress: RunProgress
    agreement: Agreement
    bus: Bus

    def __post_init__(self) -> None:
        world = self.engine.world
        self._is_main = world.ranks.is_main
        self.deleter = Deleter(self.folder, self.progress, self._is_main)
        self._staging = StagingBuffer(world.device)
        self._write: _Write | None = None

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """For `ExitStack.push`. Waits for a save under way, except after Ctrl-C."""
        patience = 0 if isinstance(error, KeyboardInterrupt) else _LAST_CHANCE_SECONDS
        if self._write is None or wait([self._write.done], patience).done:
            self._staging.release()

    def poll(self) -> None:
        """The main rank watches the folder and commits a save, so it tells the others of both."""
        if self._is_main and self.folder.ownership.is_lost():
            self.agreement.ask(FolderLost())
        if self._is_main and self._write is not None and self._write.done.done():
            self.agreement.ask(SaveDone())

    def collect(self) -> bool:
        """Announce the background save, if the ranks have agreed that it has ended."""
        if self.agreement.take(FolderLost):
            raise self.folder.ownership.loss()
        return bool(self.agreement.take(SaveDone)) and self._finish()

    def act(self, metrics: dict[str, float], is_last: bool) -> None:
        """Carry out the agreed requests. At the last step, leave nothing under way."""
        progress, agreement = self.progress, self.agreement
        saves = agreement.take(Save)
        due = agreement.take(Delete, lambda each: not self.deleter.must_wait(each))
        if saves or is_last:
            self.replicas.guard(self.engine)
        if saves:
            due += self._save(saves, metrics, is_last)
        if progress.expects_saves and progress.now.updates and not is_last:
            progress.expects_saves = False  # the optimizer's state exists only after an update
            if self._write is None:
                self._staging.reserve(self.engine.spans_to_save())
        if is_last and self.finish():
            due += self._pruning()
        self.deleter.delete(each.step for each in due)
        if is_last:
            self.deleter.wait()

    def finish(self) -> bool:
        """Wait for the save under way, if there is one."""
        if self._write is None:
            return False
        with self.bus.phase("save"):
            return self._finish()

    def save_weights(self, path: Location, states: Iterable[str]) -> None:
        """Write only the weights and these parameter states, outside the run's checkpoints."""
        wanted = (WEIGHTS, *(state_key(state, "") for state in states))
        with self.bus.phase("save"):
            spans, manifest = self.snapshots.take()
            self.write(path, [span for span in spans if span.key.startswith(wanted)], manifest)

    def write(self, path: Location, spans: list[Span], manifest: Manifest) -> None:
        """A collective of the background group, so no other write may be under way."""
        ownership, group = self.folder.ownership, self.engine.world.background_group
        destination = self.folder.checkpoints.destination(path)
        try:
            write_checkpoint(path, spans, manifest, group, ownership.check, destination)
        except SaveError:
            ownership.check()
            if self._is_main:  # the disk may be full of it
                self.folder.checkpoints.discard(path)
            raise

    def _save(self, saves: list[Save], metrics: dict[str, float], is_last: bool) -> list[Delete]:
        """Returns the deletions that have come due."""
        progress = self.progress
        tags = tuple(dict.fromkeys(save.tag for save in saves if save.tag))
        planned = [s for s in saves if progress.is_over or not self.pending.is_due_to_stop(s)]
        self.bus.unpause_all()
        with self.bus.phase("save"):
            self._finish()
            due = self._pruning()  # its exchange also brings the requests that are to be saved
            if progress.is_saved:  # straight after a resume or a rollback
                self._mark_newest(tags, is_planned=bool(planned))
                return due
            spans, manifest = self.snapshots.take(
                metrics,
                tags=tags,
                due_to_stop=not planned,
                background=bool(planned) and all(save.background for save in planned),
                pending=self.pending.record(),
            )
            in_background = all(save.background for save in saves) and not is_last
            if in_background:
                spans = self._staging.copy(spans)
            path = listing.checkpoint_path(self.folder.home, progress.now.step)
            done = in_thread("checkpoint", self.write, path, spans, manifest)
            self._write = _Write(path, manifest, done)
            if in_background:
                return due
            wait([done])
        self._finish()
        due += self._pruning()
        if planned:
            self._record_late_requests(manifest.pending)
        return due

    def _finish(self) -> bool:
        if (write := self._write) is None:
            return False
        write.done.result()
        self._write = None
        checkpoint = write.manifest.summary(write.path)
        self.progress.checkpoints.append(checkpoint)
        self.deleter.follow(write.manifest)
        self.bus.emit(events.CheckpointSaved, path=checkpoint.path, step=checkpoint.step)
        return True

    def _pruning(self) -> list[Delete]:
        """The deletions that hooks asked for in `CheckpointSaved`. A collective."""
        self.agreement.exchange()
        return self.agreement.take(
            Delete, lambda each: is_pruning(each) and not self.deleter.must_wait(each)
        )

    def _record_late_requests(self, saved: Pending) -> None:
        """What hooks asked for or logged in the checkpoint's own `CheckpointSaved`."""
        if (pending := self.pending.record()) != saved:
            self._amend_newest(pending=pending)

    def _mark_newest(self, tags: tuple[str, ...], is_planned: bool) -> None:
        newest = self.progress.checkpoints[-1]
        changes: dict[str, Any] = {
            "tags": tuple(dict.fromkeys((*newest.tags, *tags))),
            "due_to_stop": newest.due_to_stop and not is_planned,
        }
        if (marked := replace(newest, **changes)) != newest:
            self.progress.checkpoints[-1] = marked
            self._amend_newest(**changes)

    def _amend_newest(self, **changes: Any) -> None:
        if self._is_main:
            self.folder.ownership.check()
            self.folder.checkpoints.amend(self.progress.checkpoints[-1].path, changes)
