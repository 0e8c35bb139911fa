"""Opens a checkpoint that may be someone else's, whose files must all lie in its own folder."""

import os
import re
from contextlib import suppress
from pathlib import Path

from megatron_bridge.checkpoint.listing import checkpoints_at, damage_as_input_error
from megatron_bridge.checkpoint.manifest import Manifest, read_manifest
from megatron_bridge.storage.links import check_inside
from megatron_bridge.storage.locations import Location, RemotePath, is_present

_PART = re.compile(r"manifest\.json|index\.json|rank_\d+\.bin")


def open_checkpoint(path: Location) -> tuple[Location, Manifest]:
    """The checkpoint at `path`, or the newest one of the run there."""
    newest = checkpoints_at(path)[-1]
    check_parts(newest)
    with damage_as_input_error(newest):
        return newest, read_manifest(newest)


def check_parts(checkpoint: Location) -> None:
    """A folder that cannot be listed is left to its reader, which reports the damage."""
    if isinstance(checkpoint, RemotePath):  # a store has no links
        return
    with suppress(OSError), os.scandir(checkpoint) as entries:
        for entry in entries:
            if _PART.fullmatch(entry.name) and not entry.is_file(follow_symlinks=False):
                check_inside(Path(entry.path), checkpoint)


def run_folder_of(path: Location) -> Location:
    """The run that `path` is, or is a part of. A checkpoint that was copied out stands alone."""
    for folder in (path, path.parent):
        marks = (folder.parent / name for name in ("status.json", "recipe.yaml"))
        if folder.name == "checkpoints" and any(map(is_present, marks)):
            return folder.parent
    return path
