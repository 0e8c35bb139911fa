"""Shares the tokens of each row among the context-parallel ranks, and joins them again.

A row is cut into two slices a rank. The first rank takes the first and the last, the next rank
their neighbours, and so on, which gives each the same work under causal attention.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.engine.compat import versions


def local_ranges(length: int, group: Any) -> tuple[range, range]:
    """This rank's positions in a row."""
    size = length // (2 * group.size())
    early, late = group.rank() * size, length - (group.rank() + 1) * size
    return range(early, early + size), range(late, late + size)


def my_slices(rows: Tensor, group: Any) -> Tensor:
    """Of `[batch, sequence, ...]`."""
    if group.size() == 1:
        return rows
    return torch.cat([rows[:, s.start : s.stop] for s in local_ranges(rows.size(1), group)], dim=1)


def whole_rows(output: Tensor, axis: int, length: int, groups: Any) -> Tensor:
    """A module's output for all `length` positions, however they are shared out. A collective."""
    mine = length // groups.cp.size()
    if groups.tp.size() > 1 and output.size(axis) * groups.tp.size() == mine:
        part = output.movedim(axis, 0).contiguous()
        output = part.new_empty(mine, *part.shape[1:])
        versions.all_gather_single(output, part, group=groups.tp)
        output = output.movedim(0, axis)
    return all_gather_slices(output, groups.cp, axis) if output.size(axis) == mine else output


def all_gather_slices(mine: Tensor, group: Any, axis: int) -> Tensor:
    """Whole rows on every rank. A collective, whose backward pass sums the ranks' gradients."""
    if group.size() == 1:
        return mine
    return _join(mine.movedim(axis, 0), group).movedim(0, axis)


class _Join(torch.autograd.Function):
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


_join: Callable[[Tensor, Any], Tensor] = _Join.apply
