"""Finds a run's checkpoints, and resumes from the newest one that is intact."""

import logging
import sys
from dataclasses import replace

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Damaged, Manifest, read_manifest
from megatron_bridge.checkpoint.parts import check_parts
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.recipe import Recipe, home_key, home_of
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.progress import SavedCheckpoint
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import InputError, sendable
from megatron_bridge.planning.from_checkpoint.resume_checks import (
    applied_changes,
    kernel_changes,
    resume_notes,
)
from megatron_bridge.planning.plan import Plan
from megatron_bridge.storage.locations import Location
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.snapshot import Snapshots

Found = dict[Location, SavedCheckpoint | Damaged]
"""A run's checkpoints, oldest first."""

_log = logging.getLogger(__name__)


def find_checkpoints(folder: RunFolder, world: World) -> Found:
    """The main rank removes what a killed job left, and lists the rest. A collective."""
    found: Found = {}
    run_dir = folder.home
    if world.ranks.is_main:
        for path in listing.with_suffix(run_dir, listing.PARTIAL):
            _log.warning("%s is a save that never finished. Removing it.", path)
            folder.checkpoints.remove(path)
        for path in listing.with_suffix(run_dir, listing.DELETED):
            folder.checkpoints.remove(path)
        found = {path: _summary_or_damage(path) for path in listing.committed(run_dir)}
    return world.from_main(found)


def _summary_or_damage(path: Location) -> SavedCheckpoint | Damaged:
    manifest = _manifest_or_damage(path)
    if isinstance(manifest, Damaged):
        return manifest
    # Interned, so that the broadcast holds each name once, and not once a checkpoint.
    metrics = {sys.intern(name): value for name, value in manifest.metrics.items()}
    return replace(manifest.summary(path), metrics=metrics)


def share_manifest(path: Location, world: World) -> Manifest | Damaged:
    """The main rank reads it for all. A collective."""
    manifest: Manifest | Damaged | InputError | None = None
    if world.ranks.is_main:
        try:
            check_parts(path)
            manifest = _manifest_or_damage(path)
        except InputError as error:
            manifest = sendable(error)
    manifest = world.from_main(manifest)
    assert manifest is not None
    if isinstance(manifest, InputError):
        raise manifest
    return manifest


def load_checkpoint(
    path: Location, snapshots: Snapshots, world: World, rewinding: bool = False
) -> Manifest | Damaged:
    """A collective, with the same result on all ranks."""
    manifest = share_manifest(path, world)
    if isinstance(manifest, Damaged):
        return manifest
    return snapshots.restore(path, manifest, rewinding) or manifest


def _manifest_or_damage(path: Location) -> Manifest | Damaged:
    try:
        return read_manifest(path)
    except Damaged as damage:
        return damage


def resume(
    found: Found,
    snapshots: Snapshots,
    progress: RunProgress,
    plan: Plan,
    engine: Engine,
    bus: Bus,
    folder: RunFolder,
) -> tuple[Location, Manifest]:
    """Load the newest checkpoint that every rank can read. A collective."""
    with bus.phase("load"):
        path, manifest, damaged = _restore_newest(found, snapshots, engine.world, plan.recipe)
    for place, each in found.items():
        if isinstance(each, SavedCheckpoint) and place not in damaged:
            progress.checkpoints.append(each)
    if engine.world.ranks.is_main:
        for place, damage in damaged.items():
            folder.ownership.check()
            kept = folder.checkpoints.set_aside(place, listing.DAMAGED) or place
            _log.warning("%s is damaged: %s. It is now %s.", place, damage, kept.name)
        if not progress.is_over:
            world_size = engine.world.ranks.world_size
            changes = applied_changes(plan.recipe, plan.hooks, manifest, world_size)
            changes += kernel_changes(manifest, engine.kernels)
            changes += resume_notes(plan.recipe, plan.corpus, manifest)
            _log.info("Resuming from %s%s", path, "".join(f"\n  {change}" for change in changes))
    return path, manifest


def _restore_newest(
    found: Found, snapshots: Snapshots, world: World, recipe: Recipe
) -> tuple[Location, Manifest, dict[Location, Damaged]]:
    """Also returns the newer checkpoints that were damaged."""
    damaged: dict[Location, Damaged] = {}
    for path, listed in reversed(found.items()):
        loaded = listed if isinstance(listed, Damaged) else load_checkpoint(path, snapshots, world)
        if isinstance(loaded, Manifest):
            return path, loaded, damaged
        damaged[path] = loaded
    raise InputError(
        f"no checkpoint in {home_of(recipe)} can be loaded:"
        + "".join(f"\n  - {path.name}: {damage}" for path, damage in damaged.items())
        + f"\nRestore one from a copy, or choose another {home_key(recipe)} to start again."
    )
