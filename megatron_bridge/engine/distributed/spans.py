"""Maps a rank's flat shards to rectangular pieces of the whole tensors, to save and load them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from megatron_bridge.core.matrices import Matrix
from megatron_bridge.engine.distributed.shards import Block, Shard
from megatron_bridge.storage.locations import Location

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""


@dataclass(frozen=True)
class Piece:
    """A view of a local tensor, and its place in the whole tensor that is stored under `key`."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    view: torch.Tensor


@dataclass(frozen=True)
class Span:
    """`values` are the elements from `start` on of a local tensor, in row-major order."""

    key: str
    values: torch.Tensor
    start: int
    local_shape: tuple[int, ...]
    whole_shape: tuple[int, ...]
    blocks: tuple[Block, ...]

    @classmethod
    def of_shard(cls, key: str, shard: Shard, values: torch.Tensor, start: int = 0) -> "Span":
        local_shape = tuple(shard.parameter.shape)
        return cls(key, values.detach().view(-1), start, local_shape, shard.shape, shard.blocks)

    @classmethod
    def of_matrix(
        cls, key: str, matrix: Matrix, shard: Shard, values: torch.Tensor, start: int
    ) -> "Span":
        """Those of a shard's `values` that lie in one matrix of its parameter."""
        span = cls.of_shard(key, shard, values, start)
        return replace(span, whole_shape=matrix.shape, blocks=tuple(shard.blocks_in(matrix)))

    @classmethod
    def of_tensor(cls, key: str, tensor: torch.Tensor) -> "Span":
        shape = tuple(tensor.shape)
        block = Block((slice(None),) * len(shape), (0,) * len(shape))
        return cls(key, tensor.detach().view(-1), 0, shape, shape, (block,))

    def pieces(self) -> Iterator[Piece]:
        position = 0
        for corner, shape in boxes(self.local_shape, self.start, self.start + len(self.values)):
            box = self.values[position : position + math.prod(shape)].view(shape)
            position += box.numel()
            for block in self.blocks:
                view, offset = box, []
                for axis, local in enumerate(block.local):
                    first, last, _ = local.indices(self.local_shape[axis])
                    low, high = max(first, corner[axis]), min(last, corner[axis] + shape[axis])
                    if low >= high:
                        break
                    view = view.narrow(axis, low - corner[axis], high - low)
                    offset.append(block.offset[axis] + low - first)
                else:
                    yield Piece(self.key, self.whole_shape, tuple(offset), view)


class SavedTensors(Protocol):
    """A checkpoint's tensors, from which each part of the engine loads itself."""

    @property
    def path(self) -> Location: ...

    @property
    def index(self) -> Mapping[str, Any]: ...

    def fill(self, spans: Iterable[Span]) -> None: ...

    def whole(self, key: str) -> torch.Tensor: ...


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` of a tensor, in order: a partial row, rows, a partial row."""
    if not shape and start < stop:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if inside == 0 and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offset, size in boxes(shape[1:], inside, end):
                yield (index, *offset), (1, *size)
            start = index * row + end


def split_piece(piece: Piece, most_bytes: int) -> Iterator[Piece]:
    """Splits between rows, so a single row may exceed `most_bytes`."""
    if piece.view.nbytes <= most_bytes:
        yield piece
        return
    rows = max(1, most_bytes // piece.view[0].nbytes)
    for first in range(0, len(piece.view), rows):
        offset = piece.offset[0] + first, *piece.offset[1:]
        yield Piece(piece.key, piece.whole_shape, offset, piece.view[first : first + rows])
