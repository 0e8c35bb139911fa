"""Sums of squared weights, shared out so that the ranks together count each element once."""

from collections.abc import Iterable, Sequence

import torch

from megatron_bridge.engine.optimizer import Slot, squared_norms
from megatron_bridge.engine.shards import Shard
from megatron_bridge.engine.world import World


def weight_squares(
    names: Sequence[str], frozen: Iterable[Shard], trained: Iterable[Slot], world: World
) -> dict[str, torch.Tensor]:
    """This rank's share for each of `names`, in fp64: zero if it counts nothing of that one."""
    squares = dict.fromkeys(names, torch.zeros((), dtype=torch.float64, device=world.device))
    shares = {
        slot.shard.name: slot.master.detach()[: max(0, _unpadded(slot.shard) - slot.start)]
        for slot in trained
        if slot.shard.name in squares and not slot.shard.is_copy
    }
    for shard in frozen:
        if shard.name in squares and not shard.is_copy:
            values = shard.parameter.detach().reshape(-1)[: _unpadded(shard)]
            shares[shard.name] = values.tensor_split(world.ranks.dp_size)[world.ranks.dp_rank]
    if shares:
        squares.update(zip(shares, squared_norms(list(shares.values())), strict=True))
    # Copies, so that a caller's `+=` on one of the zeros does not change the others.
    return dict(zip(squares, torch.stack(list(squares.values())), strict=True))


def _unpadded(shard: Shard) -> int:
    """How many elements come before the vocabulary's padding, which fills the last rows."""
    return sum(view.numel() for _, view in shard.views(shard.parameter.detach()))
