"""The blocks in which a checkpoint stores its tensors, and the checks on them. Needs no torch."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from megatron_bridge.checkpoint.files import open_stored
from megatron_bridge.checkpoint.manifest import Damaged
from megatron_bridge.storage.locations import Location

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Shape = Annotated[tuple[Count, ...], Field(max_length=64)]
Box = tuple[Sequence[int], Sequence[int]]
"""An offset and a shape."""


@dataclass(frozen=True, slots=True)
class StoredChunk:
    """A rectangular block of a tensor, as raw bytes in one of the data files."""

    offset: Shape
    shape: Shape
    file: Annotated[str, Field(pattern=r"^rank_[0-9]{1,9}\.bin$")]
    start: Count
    length: Count
    crc32: int


@dataclass(frozen=True, slots=True)
class StoredTensor:
    dtype: str
    shape: Shape
    chunks: list[StoredChunk]

    def chunks_for(self, boxes: Iterable[Box]) -> list[StoredChunk]:
        """At least the chunks that overlap the boxes."""
        return self.chunks


def read_chunk(folder: Location, key: str, chunk: StoredChunk) -> bytearray:
    with open_stored(folder / chunk.file) as file:
        return file.read(chunk.start, chunk.length, chunk.crc32, key)


def check_fit(key: str, shape: tuple[int, ...], chunks: Iterable[StoredChunk]) -> None:
    """Each chunk must lie within the tensor, and have a whole number of bytes per element."""
    for chunk in chunks:
        elements = math.prod(chunk.shape)
        if not (
            len(chunk.offset) == len(chunk.shape) == len(shape)
            and all(
                a + n <= size for a, n, size in zip(chunk.offset, chunk.shape, shape, strict=True)
            )
            and 0 < elements <= chunk.length
            and chunk.length % elements == 0
        ):
            raise Damaged(f"a chunk of {key} does not fit it")


def check_whole(
    folder: Location, key: str, shape: tuple[int, ...], chunks: list[StoredChunk]
) -> None:
    """Check that the files have room for all of a tensor, before memory is taken for it."""
    if not covers_once(shape, ((chunk.offset, chunk.shape) for chunk in chunks)):
        raise Damaged(f"part of {key} is missing")
    lengths: dict[str, int] = defaultdict(int)
    for chunk in chunks:
        lengths[chunk.file] += chunk.length
    for name, length in lengths.items():
        with open_stored(folder / name) as file:
            if length > file.size:
                raise Damaged(f"{name} is cut short")


def covers_once(shape: Sequence[int], boxes: Iterable[Box]) -> bool:
    """Whether the boxes fill a tensor with no gap and no overlap, in linear time.

    Their volumes must add up to the tensor's. Each coordinate is first moved to a random place, so
    that a gap cannot cancel an overlap of the same size.
    """
    boxes = list(boxes)
    if len(boxes) == 1:
        return not any(boxes[0][0]) and tuple(boxes[0][1]) == tuple(shape)
    draw = random.Random(0).getrandbits
    axes: list[dict[int, int]] = [defaultdict(lambda: draw(64)) for _ in shape]

    def volume(offset: Sequence[int], lengths: Sequence[int]) -> int:
        edges = zip(axes, offset, lengths, strict=True)
        return math.prod([moved[at + length] - moved[at] for moved, at, length in edges])

    return sum(volume(*box) for box in boxes) == volume([0] * len(shape), shape)
