"""A checkpoint's index.json, and the checksums of its data. Needs no torch."""

import math
import zlib
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

from megatron_bridge.checkpoint.manifest import INDEX, Damaged, Manifest, read_stored, unreadable
from megatron_bridge.core.saved_state import StoredRecord
from megatron_bridge.storage.durable import write_durably


class StoredChunk(StoredRecord):
    """A rectangular block of a tensor, as raw bytes in one of the data files."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    file: Annotated[str, Field(pattern=r"^rank_\d+\.bin$")]
    start: int
    length: int
    crc32: int


class StoredTensor(StoredRecord):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[StoredChunk]


Index = dict[str, StoredTensor]


def read_index(folder: Path, manifest: Manifest) -> Index:
    content = read_stored(folder / INDEX)
    if zlib.crc32(content) != manifest.index_crc32:
        raise Damaged(f"{INDEX} fails its checksum")
    try:
        return TypeAdapter(Index).validate_json(content)
    except ValueError:
        raise Damaged(f"{INDEX} is not readable") from None


def write_index(folder: Path, index: Index) -> int:
    """Returns the checksum for the manifest."""
    content = TypeAdapter(Index).dump_json(index)
    write_durably(folder / INDEX, content)
    return zlib.crc32(content)


def read_chunk(folder: Path, key: str, chunk: StoredChunk) -> bytearray:
    content = bytearray(chunk.length)
    try:
        with (folder / chunk.file).open("rb") as file:
            file.seek(chunk.start)
            length = file.readinto(content)
    except OSError as error:
        raise unreadable(folder / chunk.file, error) from None
    if length < chunk.length:
        raise Damaged(f"{chunk.file} is cut short")
    if zlib.crc32(content) != chunk.crc32:
        raise Damaged(f"{key} fails its checksum in {chunk.file}")
    return content


def verify(folder: Path, index: Index) -> None:
    """Read every chunk, and check its checksum."""
    for key, tensor in index.items():
        if sum(math.prod(chunk.shape) for chunk in tensor.chunks) != math.prod(tensor.shape):
            raise Damaged(f"part of {key} is missing")
        for chunk in tensor.chunks:
            read_chunk(folder, key, chunk)
