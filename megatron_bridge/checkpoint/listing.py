"""Finds the checkpoints in a run's folder. A suffix marks a folder that does not count as one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_bridge.checkpoint.manifest import INDEX, MANIFEST, Damaged, Manifest, read_manifest
from megatron_bridge.errors import InputError
from megatron_bridge.notices import as_plain_text
from megatron_bridge.storage.locations import Location, locate

PARTIAL, DELETED, DAMAGED, ABANDONED = ".partial", ".deleted", ".damaged", ".abandoned"
HOME = ".remote_dir"
"""In a remote run's scratch folder, the file that holds the run's URL."""


def checkpoint_path(run_dir: Location, step: int) -> Location:
    return run_dir / "checkpoints" / f"step_{step:08d}"


def rollback_path(checkpoint: Location, number: int) -> Location:
    """Where the run's `number`th rollback, to `checkpoint`, saves what it does not rewind."""
    return checkpoint / f"rollback_{number:04d}"


def kept_by_rollback(checkpoint: Location) -> Location | None:
    """What the latest rollback to `checkpoint` saved, if the run has rolled back to it."""
    names = (re.fullmatch(r"rollback_(\d+)", each.name) for each in checkpoint.iterdir())
    numbers = [int(name[1]) for name in names if name and not (checkpoint / name[0]).is_symlink()]
    is_ours = numbers and not checkpoint.is_symlink()
    return rollback_path(checkpoint, max(numbers)) if is_ours else None


def with_suffix(run_dir: Location, suffix: str) -> list[Location]:
    """The checkpoint folders whose names end in `suffix`, oldest first."""
    name = re.compile(rf"step_(\d+)(?:-\d+)?{re.escape(suffix)}" if suffix else r"step_(\d+)")
    found = []
    for path in (run_dir / "checkpoints").glob("step_*"):
        if match := name.fullmatch(path.name):
            found.append((int(match[1]), path))
    return [path for _, path in sorted(found)]


def committed(run_dir: Location) -> list[Location]:
    return with_suffix(run_dir, "")


def manifests_newest_first(run_dir: Location) -> Iterator[Manifest]:
    """Damaged manifests are skipped."""
    for path in reversed(committed(run_dir)):
        with suppress(Damaged):
            yield read_manifest(path)


def checkpoints_at(path: Location) -> list[Location]:
    """The checkpoint at `path`, or those of the run there, oldest first."""
    path = locate(path)
    if (path / MANIFEST).exists() or (path / INDEX).exists():
        return [path]
    if found := committed(path.parent if path.name == "checkpoints" else path):
        return found
    if isinstance(path, Path) and (url := remote_dir_of(path)):
        raise InputError(f"{path} is only the scratch folder of a remote run. Give {url}.")
    what = "holds no checkpoint" if path.exists() else "does not exist"
    raise InputError(
        f"{path} {what}. Give a run's folder, or one of its checkpoints/step_* folders."
    )


def remote_dir_of(scratch: Path) -> str | None:
    with suppress(OSError, ValueError):
        if (scratch / HOME).is_file() and not (scratch / HOME).is_symlink():
            with (scratch / HOME).open(encoding="utf-8") as file:
                return as_plain_text(file.readline(2048).strip())
    return None


def open_newest(path: Location) -> tuple[Location, Manifest]:
    """For a path that the user gave. Damage is an error, with no fallback to an older step."""
    newest = checkpoints_at(path)[-1]
    with damage_as_input_error(newest):
        return newest, read_manifest(newest)


@contextmanager
def damage_as_input_error(path: Location) -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        raise damaged_error(path, damage) from None


def damaged_error(path: Location, damage: object) -> InputError:
    return InputError(f"{path} is damaged: {damage}. Name another checkpoint.")
