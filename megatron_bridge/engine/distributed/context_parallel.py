"""Context parallelism: shards each row's tokens over the ranks, and all-gathers them again.

A row is cut into two slices per rank. Rank 0 takes the first and the last slice, rank 1 their
neighbours, and so on. This zigzag balances the work of causal attention.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.engine.compat import versions


def local_ranges(length: int, group: Any) -> tuple[range, range]:
    """The two ranges of positions in a row that this rank holds."""
    size = length // (2 * group.size())
    early, late = group.rank() * size, length - (group.rank() + 1) * size
    return range(early, early + size), range(late, late + size)


def my_slices(rows: Tensor, group: Any) -> Tensor:
    """This rank's positions of a `[batch, sequence, ...]` tensor."""
    if group.size() == 1:
        return rows
    return torch.cat([rows[:, s.start : s.stop] for s in local_ranges(rows.size(1), group)], dim=1)


def whole_rows(output: Tensor, axis: int, length: int, groups: Any) -> Tensor:
    """All-gather a module's output over sequence and context parallelism. A collective."""
    mine = length // groups.cp.size()
    if groups.tp.size() > 1 and output.size(axis) * groups.tp.size() == mine:
        part = output.movedim(axis, 0).contiguous()
        output = part.new_empty(mine, *part.shape[1:])
        versions.all_gather_single(output, part, group=groups.tp)
        output = output.movedim(0, axis)
    return all_gather_slices(output, groups.cp, axis) if output.size(axis) == mine else output


def all_gather_slices(mine: Tensor, group: Any, axis: int) -> Tensor:
    """Whole rows on every rank. A collective, whose backward pass is a reduce-scatter."""
    if group.size() == 1:
        return mine
    return _all_gather_slices(mine.movedim(axis, 0), group).movedim(0, axis)


class _AllGatherSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: Tensor, group: Any) -> Tensor:
        ctx.group = group
        by_rank = mine.new_empty(group.size(), 2, len(mine) // 2, *mine.shape[1:])
        versions.all_gather_single(by_rank.view(-1), mine.contiguous().view(-1), group=group)
        return torch.cat([by_rank[:, 0], by_rank[:, 1].flip(0)]).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        early, late = gradient.unflatten(0, (2, ctx.group.size(), -1))
        by_rank = torch.stack([early, late.flip(0)], dim=1).contiguous()
        mine = torch.empty_like(by_rank[0])
        versions.reduce_scatter_single(mine.view(-1), by_rank.view(-1), group=ctx.group)
        return mine.flatten(0, 1), None


_all_gather_slices: Callable[[Tensor, Any], Tensor] = _AllGatherSlices.apply
