"""Puts a run back where a checkpoint left it, on all ranks together."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_bridge.checkpoint import hook_state, listing
from megatron_bridge.checkpoint.commit import set_aside
from megatron_bridge.checkpoint.manifest import Damaged, Manifest, read_manifest
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.core import events, saved_state
from megatron_bridge.engine.optim.optimizer import MOMENTS
from megatron_bridge.engine.optim.parameter_state import ShardedState
from megatron_bridge.errors import InputError
from megatron_bridge.planning.resume_checks import applied_changes, kernel_changes
from megatron_bridge.training.run import RunState

Found = dict[Path, Manifest | Damaged]
"""A run's checkpoints, oldest first."""

_log = logging.getLogger(__name__)


def find_checkpoints(run: RunState) -> Found:
    """As the main rank sees them, after it has swept up what a killed job left. A collective."""
    found: Found = {}
    if run.world.ranks.is_main:
        run_dir = run.recipe.run_dir
        for path in listing.with_suffix(run_dir, listing.PARTIAL):
            _log.warning("%s is a save that never finished. Removing it.", path)
            shutil.rmtree(path)
        for path in listing.with_suffix(run_dir, listing.DELETED):
            shutil.rmtree(path, ignore_errors=True)
        found = {path: manifest_or_damage(path) for path in listing.committed(run_dir)}
    return run.world.from_main(found)


def manifest_or_damage(path: Path) -> Manifest | Damaged:
    try:
        return read_manifest(path)
    except Damaged as damage:
        return damage


def resume(run: RunState, found: Found) -> Manifest:
    """From the newest checkpoint that every rank can read. A collective."""
    damaged: dict[Path, Damaged] = {}
    with run.bus.phase("load"):
        for path, manifest in reversed(found.items()):
            damage = manifest if isinstance(manifest, Damaged) else restore(run, path, manifest)
            if damage is None:
                break
            damaged[path] = damage
        else:
            raise InputError(
                f"no checkpoint in {run.recipe.run_dir} can be loaded:"
                + "".join(f"\n  - {path.name}: {damage}" for path, damage in damaged.items())
                + "\nRestore one from a copy, or choose another run_dir to start again."
            )
    assert isinstance(manifest, Manifest)
    run.checkpoints = [
        each.summary(place)
        for place, each in found.items()
        if isinstance(each, Manifest) and place not in damaged
    ]
    if run.world.ranks.is_main:
        _announce(run, path, manifest, damaged)
    run.bus.emit(events.CheckpointLoaded, path=path, step=manifest.progress.step)
    return manifest


def on_all_ranks(run: RunState, read: Callable[[], object]) -> Damaged | None:
    """Ranks read different bytes, so one may meet a fault that the others do not. A collective."""
    fault: Exception | None = None
    try:
        read()
    except Damaged as damage:
        fault = damage
    except InputError as error:
        fault = InputError(str(error))
    faults = [each for each in run.world.gather_objects(fault) if each is not None]
    for each in faults:
        if not isinstance(each, Damaged):
            raise each
    return next((each for each in faults if isinstance(each, Damaged)), None)


def load_parameter_state(
    run: RunState, stored: StoredTensors, manifest: Manifest, name: str
) -> None:
    """A parameter that was frozen then gets the state's initial value."""
    optimizer, described = run.engine.optimizer, manifest.parameter_states[name]
    if name not in run.engine.states:
        run.engine.states[name] = ShardedState(optimizer, **dict(described))
    run.engine.states[name].reset()
    spans = saved_state.state_spans(optimizer, name, run.engine.states[name])
    stored.fill(span for span in spans if span.key in stored.index)


def restore(
    run: RunState, path: Path, manifest: Manifest, rewinding: bool = False
) -> Damaged | None:
    """A collective. When `rewinding`, hooks with `rewinds = False` keep all their state."""
    hooks = [name for name, hook in run.plan.hooks.items() if hook.rewinds or not rewinding]
    hook_states: dict[str, Any] = {}

    def read() -> None:
        stored = StoredTensors(path, manifest)
        _load_model_and_optimizer(run, stored, manifest)
        run.engine.quantization.load_scaling(partial(_scaling, stored), manifest.precision)
        for name, described in manifest.parameter_states.items():
            if described.owner in (None, *hooks):
                load_parameter_state(run, stored, manifest, name)
        for name, younger in run.engine.states.items():
            if name not in manifest.parameter_states and younger.owner in (None, *hooks):
                younger.reset()
        for name in hooks:
            if state := manifest.hooks.get(name):
                hook_states[name] = hook_state.decode(state, stored.whole, run.world.device)

    run.engine.optimizer.finish_gathering()
    known_states = dict(run.engine.states)
    if damage := on_all_ranks(run, read):
        run.engine.states = known_states
        return damage
    run.engine.optimizer.publish_weights()
    if manifest.optimizer.loss_scaler is not None:
        run.engine.optimizer.load_scaler_state(manifest.optimizer.loss_scaler)
    run.go_to(manifest.progress)
    feed = manifest.feed
    run.feed.go_to(feed.position if feed else run.progress.samples, feed.streams if feed else {})
    for name, state in hook_states.items():
        run.bus.call(name, run.plan.hooks[name].load_state_dict, state)
    return None


def check_patches(run: RunState, path: Path, manifest: Manifest) -> None:
    """A patch without weights of its own would otherwise go missing unnoticed."""
    # Counted, since two hooks may patch one module.
    if missing := list(Counter(manifest.patches) - Counter(run.engine.model.patches)):
        raise InputError(
            f"{path} was trained with a patch on {missing[0]}. Add the hook that makes it "
            "(in `eval`, with --trust-code)."
        )


def _load_model_and_optimizer(run: RunState, stored: StoredTensors, manifest: Manifest) -> None:
    model, optimizer = run.engine.model, run.engine.optimizer
    if odd := sorted(saved_state.stored_weights(stored.index) ^ set(model.weight_names)):
        where = (
            "this run, but not in"
            if odd[0] in model.weight_names
            else "no part of this run, but is in"
        )
        raise InputError(
            f"{odd[0]} is in {where} {stored.path}. Keep the hooks that patch the model as they "
            "were, or start a new run with init_from."
        )
    check_patches(run, stored.path, manifest)
    saved, updates = manifest.optimizer, manifest.progress.updates
    begun = {
        n for n in model.trainable_names if saved_state.moment_key(MOMENTS[0], n) in stored.index
    }
    starts = {
        n: saved.late_starts.get(n, 0) if n in begun else updates for n in model.trainable_names
    }
    optimizer.late_starts = {name: start for name, start in starts.items() if start}
    optimizer.updated_samples = saved.updated_samples
    optimizer.reset_moments(begun, updates)
    stored.fill([*saved_state.master_spans(optimizer), *saved_state.moment_spans(optimizer)])
    stored.fill([*saved_state.frozen_spans(optimizer), *saved_state.buffer_spans(model)])
    for slot in optimizer.slots:  # or the old live weights would pass for a hook's edits
        slot.live.copy_(slot.master.detach())


def _scaling(stored: StoredTensors, key: str) -> torch.Tensor | None:
    key = saved_state.SCALING + key
    return stored.whole(key) if key in stored.index else None


def _announce(run: RunState, path: Path, manifest: Manifest, damaged: dict[Path, Damaged]) -> None:
    for each, damage in damaged.items():
        kept = set_aside(each, listing.DAMAGED)
        _log.warning("%s is damaged: %s. It is now %s.", each, damage, kept.name)
    if run.progress.step < run.progress.total_steps:
        changes = applied_changes(run.recipe, run.plan.hooks, manifest, run.world.ranks.world_size)
        changes += kernel_changes(manifest, run.engine.kernels)
        _log.info("Resuming from %s%s", path, "".join(f"\n  {change}" for change in changes))
