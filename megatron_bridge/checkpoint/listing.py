"""The checkpoints in a run's folder, and the names that mark their stage of life."""

import re
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.checkpoint.manifest import INDEX, MANIFEST, Damaged, Manifest, read_manifest
from megatron_bridge.errors import InputError

PARTIAL, DELETED, DAMAGED, ABANDONED = ".partial", ".deleted", ".damaged", ".abandoned"


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:08d}"


def with_suffix(run_dir: Path, suffix: str) -> list[Path]:
    """The checkpoint folders whose names end in `suffix`, oldest first."""
    name = re.compile(rf"step_(\d+)(?:-\d+)?{re.escape(suffix)}" if suffix else r"step_(\d+)")
    found = [(name.fullmatch(path.name), path) for path in (run_dir / "checkpoints").glob("step_*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def committed(run_dir: Path) -> list[Path]:
    return with_suffix(run_dir, "")


def manifests_newest_first(run_dir: Path) -> Iterator[Manifest]:
    """Those that are damaged are left out."""
    for path in reversed(committed(run_dir)):
        try:
            yield read_manifest(path)
        except Damaged:
            continue


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).exists() or (path / INDEX).exists()


def checkpoints_at(path: Path) -> list[Path]:
    """The checkpoint at `path`, or those of the run there, oldest first."""
    if is_checkpoint(path):
        return [path]
    if found := committed(path.parent if path.name == "checkpoints" else path):
        return found
    what = "holds no checkpoint" if path.exists() else "does not exist"
    raise InputError(
        f"{path} {what}. Give a run's folder, or one of its checkpoints/step_* folders."
    )


def open_newest(path: Path) -> tuple[Path, Manifest]:
    """For a checkpoint that the user names, where falling back would not be what they asked."""
    newest = checkpoints_at(path)[-1]
    try:
        return newest, read_manifest(newest)
    except Damaged as damage:
        raise damaged_error(newest, damage) from None


def damaged_error(path: Path, damage: object) -> InputError:
    return InputError(f"{path} is damaged: {damage}. Name another checkpoint.")
