"""Reads and writes in a folder that may be someone else's, without following its links."""

import logging
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from megatron_bridge.errors import InputError
from megatron_bridge.storage.locations import Location
from megatron_bridge.storage.scratch import scratch_beside

_log = logging.getLogger(__name__)


def remove_link(path: Path) -> None:
    """If `path` is a symbolic link, remove it. What it points to stays as it is."""
    with suppress(OSError):  # it is no link, or another rank has just removed it
        target = path.readlink()
        path.unlink()
        _log.warning("Removed the link %s, so as not to write through it to %r.", path, str(target))
    if path.is_symlink():
        raise PermissionError(f"{path} is a link that cannot be removed")


def make_subfolder(path: Path) -> Path:
    """Create a folder inside a run's folder, in place of any link."""
    remove_link(path)
    path.mkdir(parents=True, exist_ok=True)
    return path


def open_to_append(path: Path) -> BinaryIO:
    """Open as `a+b`. A file with hard links, as `cp -al` makes, is first replaced by a copy."""
    remove_link(path)
    with suppress(FileNotFoundError):
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode):
            path.unlink()  # a pipe or a device
        elif found.st_nlink > 1:
            with scratch_beside(path) as copy:
                shutil.copyfile(path, copy)
                copy.replace(path)
    return open(path, "a+b", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o666))


def refuse_links(path: Path, run_dir: Path) -> None:
    """Refuse to write to a `path` that the user chose, if a link in `run_dir` would divert it."""
    run_dir, path = run_dir.resolve(), path.absolute()
    for place in filter(Path.is_symlink, (path, *path.parents)):
        link = place.parent.resolve() / place.name
        if link.is_relative_to(run_dir) and link != run_dir / "checkpoints":
            raise InputError(
                f"{place} is a link in a run's folder, and nothing is written through one. "
                f"Remove it, or name the place that it leads to, {str(place.readlink())!r}."
            )


def is_inside(path: Path, folder: Path) -> bool:
    """Whether `path` lies in `folder` once links are followed, and is no pipe or device."""
    target, folder = Path(os.path.realpath(path)), Path(os.path.realpath(folder))
    # In Hugging Face's cache, every file under `snapshots` is a link into `blobs`.
    blobs = [each.with_name("blobs") for each in folder.parents if each.name == "snapshots"]
    is_special = os.path.exists(target) and not (target.is_file() or target.is_dir())
    return (target.is_relative_to(folder) or target.parent in blobs) and not is_special


def check_inside(path: Location, folder: Location) -> None:
    if isinstance(path, Path) and isinstance(folder, Path) and not is_inside(path, folder):
        raise InputError(
            f"{str(path)!r} is not a file inside {folder}, so it is not read. "
            "If it is a link that you trust, replace it by a copy (cp -rL)."
        )
