"""The atomic renames that commit a checkpoint, and that take one out of the run.

A save writes into `step_N.partial`. The checkpoint counts once `commit` has renamed that folder to
`step_N`, so a job that is killed at any moment leaves no incomplete checkpoint under that name.
"""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint.index import Index, write_index
from megatron_bridge.checkpoint.listing import PARTIAL
from megatron_bridge.checkpoint.manifest import Manifest, read_manifest, write_manifest
from megatron_bridge.storage.durable import sync_folder

_log = logging.getLogger(__name__)


def partial_folder(path: Path) -> Path:
    """Where the ranks write the checkpoint that is to be committed as `path`."""
    return path.with_name(path.name + PARTIAL)


def commit(path: Path, index: Index, manifest: Manifest) -> None:
    """Call on the main rank, once every rank's data file is on disk."""
    partial = partial_folder(path)
    for name in {chunk.file for tensor in index.values() for chunk in tensor.chunks}:
        if not (partial / name).exists():
            raise OSError(f"{name} is not visible here. All ranks must share one run_dir.")
    write_description(partial, index, manifest)
    partial.rename(path)
    sync_folder(path.parent)
    sync_folder(path.parent.parent)


def write_description(folder: Path, index: Index, manifest: Manifest) -> None:
    checksum = write_index(folder, index)
    write_manifest(folder, manifest.model_copy(update={"index_crc32": checksum}))


def amend(path: Path, changes: dict[str, Any]) -> None:
    """Atomically change some fields of a committed checkpoint's manifest."""
    if path.is_symlink():
        _log.warning("%s is a link, so this change is not saved in it: %s", path, changes)
    else:
        write_manifest(path, read_manifest(path).model_copy(update=changes))


def remove(path: Path) -> None:
    """Remove a folder that is not a committed checkpoint. Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def set_aside(path: Path, suffix: str) -> Path:
    """Take a checkpoint out of the run by adding `suffix` to its name. Overwrites nothing."""
    target, number = path.with_name(path.name + suffix), 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{path.name}-{number}{suffix}")
    return path.rename(target)
