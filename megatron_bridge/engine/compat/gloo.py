"""Collectives that Megatron-Core calls and Gloo gets wrong, made of ones that it gets right."""

from typing import Any

import torch
import torch.distributed as dist


def gather_uneven(parts: list[torch.Tensor], mine: torch.Tensor, group: Any) -> None:
    """Gloo's own takes parts of one size, and experts get different numbers of tokens."""
    parts[group.rank()].copy_(mine)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def scatter_uneven(mine: torch.Tensor, parts: list[torch.Tensor], group: Any) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    mine.copy_(total.split([len(part) for part in parts])[group.rank()])


def gather_uncoalesced(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
) -> Any:
    """`all_gather_into_tensor`, finished on return and out of a coalescing manager's reach.

    A group's two threads each write the name of what they have finished into one string, without
    a lock. A coalesced gather's name is long enough to be on the heap, and may be freed twice.
    """
    parts = list(output_tensor.view(group.size(), -1))
    work: Any = dist.all_gather(parts, input_tensor.view(-1), group=group, async_op=True)
    work.wait()
    return work
