"""The files under a folder or a glob, without clutter. A Zarr store counts as one."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.data.formats.names import is_clutter
from megatron_bridge.errors import InputError

_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_SAVED_SHARD = re.compile(r"data-\d+-of-(\d+)\.arrow|dataset\.arrow")


def is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def list_glob(pattern: str) -> Iterator[str]:
    """A folder that matches stands for its files."""
    root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder))
    rest = Path(pattern).relative_to(root)
    matches = {
        match.rstrip(os.sep) for match in glob.glob(str(rest), root_dir=root, recursive=True)
    }
    named = {part for part in rest.parts if not is_glob(part)}
    for match in matches:
        parts = match.split(os.sep)
        if any(is_clutter(part) and part not in named for part in parts):
            continue
        if any(os.sep.join(parts[:depth]) in matches for depth in range(1, len(parts))):
            continue  # listed with its folder
        path = os.path.join(root, match)
        yield from list_folder(path) if os.path.isdir(path) else _list_file(path)


def list_folder(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """A Zarr store is given with a final separator, since its name need not show what it is."""
    if (real := os.path.realpath(folder)) in above:
        return  # a link back up
    if folder.lower().endswith(".zarr") or any(
        os.path.exists(os.path.join(folder, marker)) for marker in _ZARR_MARKERS
    ):
        yield folder + os.sep
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from None
    if "dataset_dict.json" in entries:
        splits = sorted(e.path for name, e in entries.items() if e.is_dir() and name[0] != ".")
        raise InputError(f"{folder} holds a dataset's splits. Give one of {', '.join(splits)}.")
    if "state.json" in entries and "dataset_info.json" in entries:
        yield from _list_saved_dataset(folder, list(entries))
        return
    for name, entry in entries.items():
        if is_clutter(name):
            continue
        if entry.is_dir():
            yield from list_folder(entry.path, (*above, real))
        else:
            yield from [entry.path] if entry.is_file() else _list_file(entry.path)


def _list_file(path: str) -> list[str]:
    if not os.path.exists(path):
        raise InputError(
            f"{path} is a link to a file that is missing. Fetch it or remove the link."
        )
    return [path] if os.path.isfile(path) else []


def _list_saved_dataset(folder: str, names: list[str]) -> list[str]:
    """`save_to_disk`'s shards, without the Arrow files that `map` caches beside them."""
    shards = [shard for shard in map(_SAVED_SHARD.fullmatch, names) if shard]
    if {int(shard[1] or 1) for shard in shards} != {len(shards)}:
        raise InputError(
            f"the dataset in {folder} lacks shards, or has some of an earlier one. "
            "Save or copy it again, to an empty folder."
        )
    return [os.path.join(folder, shard[0]) for shard in shards]
