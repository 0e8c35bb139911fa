"""Maps each of a rank's parameters to its tensor-parallel slice of the whole parameter."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.core.matrices import Matrix
from megatron_bridge.core.run import Ranks


@dataclass(frozen=True)
class Block:
    """A box of a local tensor, and where that box starts in the whole tensor."""

    local: tuple[slice, ...]
    offset: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's slice of one parameter."""

    name: str
    parameter: torch.nn.Parameter
    shape: tuple[int, ...]
    """The whole parameter's shape, without the vocabulary's padding."""
    blocks: tuple[Block, ...]
    """Together they cover this rank's slice, except for the vocabulary's padding."""
    is_copy: bool
    """Whether another rank of this model replica holds the same values and is their owner."""

    def views(self, tensor: torch.Tensor) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
        """The offset and the view of each block, in a tensor that is shaped like the parameter."""
        return ((block.offset, tensor[block.local]) for block in self.blocks)

    def blocks_in(self, matrix: Matrix) -> Iterator[Block]:
        """The parts of the blocks that lie in one matrix of the parameter, with offsets in that."""
        if not matrix.rows:
            yield from self.blocks
            return
        for block in self.blocks:
            first, last, _ = block.local[0].indices(self.parameter.shape[0])
            shift, position = block.offset[0] - first, 0
            for rows in matrix.rows:
                low, high = max(first + shift, rows.start), min(last + shift, rows.stop)
                if low < high:
                    local = slice(low - shift, high - shift), *block.local[1:]
                    yield Block(local, (position + low - rows.start, *block.offset[1:]))
                position += len(rows)


def replica_group(name: str, groups: Any) -> Any:
    """The data-parallel group of a parameter: the ranks that hold the same slice of it."""
    return groups.expt_dp if EXPERT.search(name) else groups.dp_cp


def describe(name: str, parameter: torch.nn.Parameter, ranks: Ranks, rows: int | None) -> Shard:
    """Read Megatron's tensor-parallel attributes. `rows` is the length without padding, if any."""
    is_split = getattr(parameter, "tensor_model_parallel", False)
    is_copy = getattr(parameter, "shared", False) or (not is_split and ranks.tp_rank > 0)
    shape = list(parameter.shape)
    everything = [slice(None)] * len(shape)
    origin = [0] * len(shape)
    if not is_split:
        whole = Block(tuple(everything), tuple(origin))
        return Shard(name, parameter, tuple(shape), (whole,), is_copy)
    # A stride of 2 marks a gated MLP: a rank has a slice of the gate, then one of the values.
    axis: int = getattr(parameter, "partition_dim")  # noqa: B009
    stride: int = getattr(parameter, "partition_stride")  # noqa: B009
    length = shape[axis] // stride
    shape[axis] = rows or shape[axis] * ranks.tp_size
    blocks = []
    for part in range(stride):
        origin[axis] = (part * ranks.tp_size + ranks.tp_rank) * length
        if (real := min(length, shape[axis] - origin[axis])) > 0:
            everything[axis] = slice(part * length, part * length + real)
            blocks.append(Block(tuple(everything), tuple(origin)))
    return Shard(name, parameter, tuple(shape), tuple(blocks), is_copy)
