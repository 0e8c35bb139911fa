"""Finds a run's checkpoints, and resumes from the newest one that is intact."""

import logging
import shutil
from pathlib import Path

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.commit import set_aside
from megatron_bridge.checkpoint.manifest import Damaged, Manifest, read_manifest
from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import InputError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.planning.resume_checks import applied_changes, kernel_changes
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.snapshot import Snapshots

Found = dict[Path, Manifest | Damaged]
"""A run's checkpoints, oldest first."""

_log = logging.getLogger(__name__)


def find_checkpoints(run_dir: Path, world: World) -> Found:
    """The main rank removes what a killed job left, and lists the rest. A collective."""
    found: Found = {}
    if world.ranks.is_main:
        for path in listing.with_suffix(run_dir, listing.PARTIAL):
            _log.warning("%s is a save that never finished. Removing it.", path)
            shutil.rmtree(path)
        for path in listing.with_suffix(run_dir, listing.DELETED):
            shutil.rmtree(path, ignore_errors=True)
        found = {path: manifest_or_damage(path) for path in listing.committed(run_dir)}
    return world.from_main(found)


def manifest_or_damage(path: Path) -> Manifest | Damaged:
    try:
        return read_manifest(path)
    except Damaged as damage:
        return damage


def resume(
    found: Found, snapshots: Snapshots, progress: RunProgress, plan: Plan, engine: Engine, bus: Bus
) -> Manifest:
    """Load the newest checkpoint that every rank can read. A collective."""
    with bus.phase("load"):
        path, manifest, damaged = _restore_newest(found, snapshots, plan.recipe.run_dir)
    for place, each in found.items():
        if isinstance(each, Manifest) and place not in damaged:
            progress.checkpoints.append(each.summary(place))
    if engine.world.ranks.is_main:
        for place, damage in damaged.items():
            kept = set_aside(place, listing.DAMAGED)
            _log.warning("%s is damaged: %s. It is now %s.", place, damage, kept.name)
        if progress.now.step < progress.now.total_steps:
            world_size = engine.world.ranks.world_size
            changes = applied_changes(plan.recipe, plan.hooks, manifest, world_size)
            changes += kernel_changes(manifest, engine.kernels)
            _log.info("Resuming from %s%s", path, "".join(f"\n  {change}" for change in changes))
    bus.emit(events.CheckpointLoaded, path=path, step=progress.now.step)
    return manifest


def _restore_newest(
    found: Found, snapshots: Snapshots, run_dir: Path
) -> tuple[Path, Manifest, dict[Path, Damaged]]:
    """Also returns the newer checkpoints that were damaged."""
    damaged: dict[Path, Damaged] = {}
    for path, manifest in reversed(found.items()):
        if isinstance(manifest, Damaged):
            damaged[path] = manifest
        elif damage := snapshots.restore(path, manifest):
            damaged[path] = damage
        else:
            return path, manifest, damaged
    raise InputError(
        f"no checkpoint in {run_dir} can be loaded:"
        + "".join(f"\n  - {path.name}: {damage}" for path, damage in damaged.items())
        + "\nRestore one from a copy, or choose another run_dir to start again."
    )
