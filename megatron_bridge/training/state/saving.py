"""The acts of saving and deleting checkpoints. When to do so is up to hooks."""

import math
import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint import hook_state, listing
from megatron_bridge.checkpoint.commit import set_aside
from megatron_bridge.checkpoint.manifest import (
    Manifest,
    StoredFeed,
    StoredOptimizer,
    StoredState,
    read_manifest,
    write_manifest,
)
from megatron_bridge.checkpoint.writing import StagingBuffer, write_checkpoint
from megatron_bridge.core import events
from megatron_bridge.core.progress import SavedCheckpoint
from megatron_bridge.core.saved_state import SCALING, WEIGHTS, spans_to_write, state_key
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.errors import SaveError
from megatron_bridge.training.agreement import Collect, Delete, Save
from megatron_bridge.training.run import RunState

# After an error, how long a save that is under way may take to land.
_LAST_CHANCE_SECONDS = 60.0


@dataclass(frozen=True)
class _Write:
    checkpoint: SavedCheckpoint
    done: Future[None]


class Saver:
    """At most one save is under way. All ranks make the same calls, in the same order."""

    def __init__(self, run: RunState) -> None:
        self._run, self._is_main = run, run.world.ranks.is_main
        self._staging = StagingBuffer(run.world.device)
        self._write: _Write | None = None
        self._deletions: list[Future[None]] = []

    def poll(self) -> None:
        """The main rank commits, so it is the one to tell the others."""
        if self._is_main and self._write is not None and self._write.done.done():
            self._run.agreement.ask(Collect())

    def collect(self) -> bool:
        """Announce the background save, if the ranks have agreed that it has ended."""
        return bool(self._run.agreement.take(Collect)) and self._finish()

    def act(self, metrics: dict[str, float], is_last: bool) -> None:
        """Carry out the agreed requests. At the last step, leave nothing under way."""
        agreement, announced = self._run.agreement, False
        if saves := agreement.take(Save):
            tags = tuple(dict.fromkeys(save.tag for save in saves if save.tag))
            background = all(save.background for save in saves) and not is_last
            announced = self._save(tags, metrics, background)
        if self._run.expects_saves and self._run.progress.updates and not is_last:
            self._run.expects_saves = False  # only after an update are there moments to measure
            if self._write is None:
                self._staging.reserve(self._engine_spans())
        if is_last:
            announced |= self.finish()
        if announced:
            agreement.exchange()  # for what hooks asked in CheckpointSaved
        for request in agreement.take(Delete):
            self._delete(request.step)
        if is_last:
            wait(self._deletions)

    def abandon_after(self, step: int) -> None:
        """Take the later checkpoints out of the run. Those with a tag are renamed, not deleted."""
        for checkpoint in [each for each in self._run.checkpoints if each.step > step]:
            if checkpoint.tags and self._is_main and checkpoint.path.exists():
                set_aside(checkpoint.path, listing.ABANDONED)
            self._delete(checkpoint.step)

    def close(self, at_once: bool) -> None:
        patience = 0 if at_once else _LAST_CHANCE_SECONDS
        if self._write is None or wait([self._write.done], patience).done:
            self._staging.release()

    def finish(self) -> bool:
        """Wait for the save under way, if there is one."""
        if self._write is None:
            return False
        with self._run.bus.phase("save"):
            return self._finish()

    def save_weights(self, path: Path, states: Iterable[str]) -> None:
        """The weights and these parameter states alone, as a checkpoint that is not the run's."""
        wanted = (WEIGHTS, *(state_key(state, "") for state in states))
        with self._run.bus.phase("save"):
            spans, manifest = self._snapshot((), {})
            spans = [span for span in spans if span.key.startswith(wanted)]
            write_checkpoint(path, spans, manifest, self._run.world.background_group)

    def hook_states(self) -> tuple[dict[str, Any], list[Span]]:
        """Every hook's state as JSON, and the tensors in it."""
        run, states, spans = self._run, {}, []
        for name, hook in run.plan.hooks.items():
            state = run.bus.call(name, hook.state_dict)
            states[name], tensors = hook_state.encode(name, state, run.world.device)
            spans += [Span.of_tensor(key, tensor) for key, tensor in tensors.items()]
        return states, spans

    def _save(self, tags: tuple[str, ...], metrics: dict[str, float], background: bool) -> bool:
        """Returns whether any checkpoint was announced."""
        run = self._run
        run.bus.wake_all()
        with run.bus.phase("save"):
            announced = self._finish()
            if run.checkpoints and run.checkpoints[-1].step == run.progress.step:
                self._add_tags(tags)  # straight after a resume
                return announced
            path = listing.checkpoint_path(run.recipe.run_dir, run.progress.step)
            spans, manifest = self._snapshot(tags, metrics)
            if background:
                spans = self._staging.copy(spans)
            done = _in_thread(write_checkpoint, path, spans, manifest, run.world.background_group)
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
        self._run.checkpoints.append(checkpoint)
        self._run.bus.emit(events.CheckpointSaved, path=checkpoint.path, step=checkpoint.step)
        return True

    def _snapshot(
        self, tags: tuple[str, ...], metrics: dict[str, float]
    ) -> tuple[list[Span], Manifest]:
        run, engine, corpus = self._run, self._run.engine, self._run.plan.corpus
        hooks, hook_spans = self.hook_states()
        engine.optimizer.adopt_edits()
        spans = self._engine_spans()
        manifest = Manifest(
            progress=run.progress,
            tags=tags,
            metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
            recipe=run.recipe.to_dict(),
            world_size=run.world.ranks.world_size,
            precision=engine.optimizer.precision,
            vocab_size=run.plan.vocab_size,
            tokenizer=corpus.tokenizer.fingerprint,
            data=corpus.fingerprints,
            optimizer=StoredOptimizer(
                updated_samples=engine.optimizer.updated_samples,
                late_starts=engine.optimizer.late_starts,
                loss_scaler=engine.optimizer.scaler_state(),
            ),
            parameter_states={
                name: StoredState(owner=state.owner, initial=state.initial, on_host=state.on_host)
                for name, state in engine.states.items()
            },
            hooks=hooks,
            patches=tuple(engine.model.patches),
            merges=engine.model.merges,
            kernels=engine.kernels,
            rollbacks=tuple(run.rollbacks),
            feed=StoredFeed(
                position=run.position,
                source_samples=tuple(corpus.blend.counts(run.position)),
                streams=run.feed.stream_states(),
            ),
        )
        return spans + hook_spans if self._is_main else spans, manifest

    def _engine_spans(self) -> list[Span]:
        engine = self._run.engine
        spans = spans_to_write(engine.model, engine.optimizer, engine.states)
        scaling = engine.quantization.scaling_to_write()
        return spans + [Span.of_tensor(SCALING + key, tensor) for key, tensor in scaling.items()]

    def _add_tags(self, tags: tuple[str, ...]) -> None:
        newest = self._run.checkpoints[-1]
        if new := [tag for tag in tags if tag not in newest.tags]:
            manifest = read_manifest(newest.path).model_copy(update={"tags": (*newest.tags, *new)})
            self._run.checkpoints[-1] = manifest.summary(newest.path)
            if self._is_main:
                write_manifest(newest.path, manifest)

    def _delete(self, step: int) -> None:
        for checkpoint in [each for each in self._run.checkpoints if each.step == step]:
            self._run.checkpoints.remove(checkpoint)
            if self._is_main and checkpoint.path.exists():
                # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
                doomed = set_aside(checkpoint.path, listing.DELETED)
                self._deletions = [each for each in self._deletions if not each.done()]
                self._deletions.append(_in_thread(_remove, doomed))


def _remove(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _in_thread(work: Callable[..., None], *arguments: Any) -> Future[None]:
    """Not in an executor, whose threads would keep a failed process alive."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work(*arguments)
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()
    return done
