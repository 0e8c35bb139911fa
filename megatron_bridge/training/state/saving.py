"""Saves and deletes checkpoints, in the background or not. Hooks decide when."""

import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.commit import set_aside
from megatron_bridge.checkpoint.manifest import read_manifest, write_manifest
from megatron_bridge.checkpoint.writing import StagingBuffer, write_checkpoint
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.progress import SavedCheckpoint
from megatron_bridge.core.saved_state import WEIGHTS, state_key
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import SaveError
from megatron_bridge.training.agreement import Agreement
from megatron_bridge.training.requests import Delete, Save, SaveDone
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.snapshot import Snapshots

# After an error, how long to wait for a save that is under way.
_LAST_CHANCE_SECONDS = 60.0


@dataclass(frozen=True)
class _Write:
    checkpoint: SavedCheckpoint
    done: Future[None]


@dataclass
class Saver:
    """At most one save is under way. All ranks make the same calls, in the same order."""

    run_dir: Path
    engine: Engine
    snapshots: Snapshots
    progress: RunProgress
    agreement: Agreement
    bus: Bus

    def __post_init__(self) -> None:
        world = self.engine.world
        self._is_main, self._group = world.ranks.is_main, world.background_group
        self._staging = StagingBuffer(world.device)
        self._write: _Write | None = None
        self._deletions: list[Future[None]] = []

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """For `ExitStack.push`. Waits for a save under way, except after Ctrl-C."""
        patience = 0 if isinstance(error, KeyboardInterrupt) else _LAST_CHANCE_SECONDS
        if self._write is None or wait([self._write.done], patience).done:
            self._staging.release()

    def poll(self) -> None:
        """The main rank commits a save, so it tells the others when that is done."""
        if self._is_main and self._write is not None and self._write.done.done():
            self.agreement.ask(SaveDone())

    def collect(self) -> bool:
        """Announce the background save, if the ranks have agreed that it has ended."""
        return bool(self.agreement.take(SaveDone)) and self._finish()

    def act(self, metrics: dict[str, float], is_last: bool) -> None:
        """Carry out the agreed requests. At the last step, leave nothing under way."""
        announced = False
        if saves := self.agreement.take(Save):
            tags = tuple(dict.fromkeys(save.tag for save in saves if save.tag))
            background = all(save.background for save in saves) and not is_last
            announced = self._save(tags, metrics, background)
        if self.progress.expects_saves and self.progress.now.updates and not is_last:
            self.progress.expects_saves = False  # Adam's moments exist only after an update
            if self._write is None:
                self._staging.reserve(self.engine.spans_to_save())
        if is_last:
            announced |= self.finish()
        if announced:
            self.agreement.exchange()  # for what hooks asked in CheckpointSaved
        for request in self.agreement.take(Delete):
            self._delete(request.step)
        if is_last:
            wait(self._deletions)

    def abandon_after(self, step: int) -> None:
        """Take the later checkpoints out of the run. Those with a tag are renamed, not deleted."""
        for checkpoint in [each for each in self.progress.checkpoints if each.step > step]:
            if checkpoint.tags and self._is_main and checkpoint.path.exists():
                set_aside(checkpoint.path, listing.ABANDONED)
            self._delete(checkpoint.step)

    def finish(self) -> bool:
        """Wait for the save under way, if there is one."""
        if self._write is None:
            return False
        with self.bus.phase("save"):
            return self._finish()

    def save_weights(self, path: Path, states: Iterable[str]) -> None:
        """Write only the weights and these parameter states, outside the run's checkpoints."""
        wanted = (WEIGHTS, *(state_key(state, "") for state in states))
        with self.bus.phase("save"):
            spans, manifest = self.snapshots.take((), {})
            spans = [span for span in spans if span.key.startswith(wanted)]
            write_checkpoint(path, spans, manifest, self._group)

    def _save(self, tags: tuple[str, ...], metrics: dict[str, float], background: bool) -> bool:
        """Returns whether any checkpoint was announced."""
        self.bus.unpause_all()
        with self.bus.phase("save"):
            announced = self._finish()
            if self.progress.is_saved:
                self._add_tags(tags)  # straight after a resume
                return announced
            path = listing.checkpoint_path(self.run_dir, self.progress.now.step)
            spans, manifest = self.snapshots.take(tags, metrics)
            if background:
                spans = self._staging.copy(spans)
            done = in_thread("checkpoint", write_checkpoint, path, spans, manifest, self._group)
            self._write = _Write(manifest.summary(path), done)
            if not background:
                wait([done])
        return announced if background else self._finish()

    def _finish(self) -> bool:
        if self._write is None:
            return False
        checkpoint = self._write.checkpoint
        try:
            self._write.done.result()
        except SaveError:
            if self._is_main:  # the disk may be full of it
                shutil.rmtree(f"{checkpoint.path}{listing.PARTIAL}", ignore_errors=True)
            raise
        self._write = None
        self.progress.checkpoints.append(checkpoint)
        self.bus.emit(events.CheckpointSaved, path=checkpoint.path, step=checkpoint.step)
        return True

    def _add_tags(self, tags: tuple[str, ...]) -> None:
        newest = self.progress.checkpoints[-1]
        if new := [tag for tag in tags if tag not in newest.tags]:
            manifest = read_manifest(newest.path).model_copy(update={"tags": (*newest.tags, *new)})
            self.progress.checkpoints[-1] = manifest.summary(newest.path)
            if self._is_main:
                write_manifest(newest.path, manifest)

    def _delete(self, step: int) -> None:
        for checkpoint in [each for each in self.progress.checkpoints if each.step == step]:
            self.progress.checkpoints.remove(checkpoint)
            if self._is_main and checkpoint.path.exists():
                # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
                doomed = set_aside(checkpoint.path, listing.DELETED)
                self._deletions = [each for each in self._deletions if not each.done()]
                self._deletions.append(in_thread("checkpoint", _remove, doomed))


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def in_thread(name: str, work: Callable[..., None], *arguments: Any) -> Future[None]:
    """Run `work` in a daemon thread. An executor's threads would keep a failed process alive."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done
