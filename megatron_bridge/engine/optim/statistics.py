"""Sums of squared weights, shared out so that the ranks together count each element once."""

from collections.abc import Iterable, Sequence

import torch

from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.optim.ddp import OptimizerSlice, ParamSlice
from megatron_bridge.engine.optim.optimizer import squared_norms


def weight_squares(
    names: Sequence[str], shares: Iterable[ParamSlice], device: torch.device
) -> dict[str, torch.Tensor]:
    """This rank's share for each of `names`, in fp64: zero if it counts nothing of that one."""
    squares = dict.fromkeys(names, torch.zeros((), dtype=torch.float64, device=device))
    counted = {
        share.shard.name: _values(share)[: max(0, _unpadded(share.shard) - share.start)]
        for share in shares
        if share.shard.name in squares and not share.is_copy
    }
    if counted:
        squares.update(zip(counted, squared_norms(list(counted.values())), strict=True))
    # Copies, so that a caller's `+=` on one of the zeros does not change the others.
    return dict(zip(squares, torch.stack(list(squares.values())), strict=True))


def _values(share: ParamSlice) -> torch.Tensor:
    return share.master.detach() if isinstance(share, OptimizerSlice) else share.live


def _unpadded(shard: Shard) -> int:
    """How many elements come before the vocabulary's padding, which fills the last rows."""
    shaped = torch.empty(shard.parameter.shape, device="meta")
    return sum(view.numel() for _, view in shard.views(shaped))
