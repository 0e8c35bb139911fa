"""A checkpoint's index.json, which locates every chunk. Needs no torch."""

import zlib
from pathlib import Path

from megatron_bridge.checkpoint.chunks import StoredTensor, check_fit, check_whole
from megatron_bridge.checkpoint.files import adapter, new_file, open_stored, parse
from megatron_bridge.checkpoint.lookup import LOOKUP, ListedTensor, read_lookup, write_lookup
from megatron_bridge.checkpoint.manifest import INDEX, Damaged, Manifest
from megatron_bridge.storage.locations import Location

Index = dict[str, StoredTensor]

_SMALL_INDEX = 64 << 10  # bytes. Reading this much is quicker than searching it.


def write_index(folder: Path, index: Index) -> int:
    """Returns the checksum for the manifest. The caller syncs the folder."""
    content = adapter(Index).dump_json(index)
    with new_file(folder / INDEX) as file:
        file.write(content)
    if len(content) > _SMALL_INDEX:
        write_lookup(folder, index, content)
    return zlib.crc32(content)


def read_index(folder: Location, manifest: Manifest) -> Index:
    """All of it. The lookup is checked too."""
    read_lookup(folder, manifest.index_crc32, check_all=True)
    return _read_whole(folder, manifest)


def open_index(
    folder: Location, manifest: Manifest, check_all: bool
) -> Index | dict[str, ListedTensor]:
    """Leaves the chunks for later if it can. `check_all` also checks what is not read."""
    listed = read_lookup(folder, manifest.index_crc32, check_all)
    if listed is None:
        return _read_whole(folder, manifest)
    if check_all:
        with open_stored(folder / INDEX) as file:
            file.check(0, file.size, manifest.index_crc32)
    return listed


def verify(folder: Location, index: Index) -> None:
    """Check that each tensor is whole, that the lookup agrees, and every chunk's checksum."""
    with open_stored(folder / INDEX) as file:
        listed = read_lookup(folder, file.checksum(0, file.size), check_all=True)
    if listed is not None and index != {key: each.read() for key, each in listed.items()}:
        raise Damaged(f"{LOOKUP} disagrees with {INDEX}")
    for key, tensor in index.items():
        check_whole(folder, key, tensor.shape, tensor.chunks)
        for chunk in tensor.chunks:
            with open_stored(folder / chunk.file) as file:
                file.check(chunk.start, chunk.length, chunk.crc32, key)


def _read_whole(folder: Location, manifest: Manifest) -> Index:
    with open_stored(folder / INDEX) as file:
        index = parse(Index, file.read(0, file.size, manifest.index_crc32), INDEX)
    for key, tensor in index.items():
        check_fit(key, tensor.shape, tensor.chunks)
    return index
