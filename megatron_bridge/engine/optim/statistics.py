"""Sums and checksums of weights and gradients, from the slices that this rank holds."""

import zlib
from collections.abc import Iterable, Sequence

import torch

from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.optim.ddp import OptimizerSlice, ParamSlice, without_padding


def weight_squares(
    names: Sequence[str], slices: Iterable[ParamSlice], device: torch.device
) -> dict[str, torch.Tensor]:
    """This rank's part of each sum of squares, in fp64. Over all ranks, an element counts once."""
    squares = dict.fromkeys(names, torch.zeros((), dtype=torch.float64, device=device))
    counted = {}
    for part in slices:
        if part.shard.name in squares and not part.is_copy:
            weights = part.master.detach() if isinstance(part, OptimizerSlice) else part.live
            counted[part.shard.name] = without_padding(weights, part)
    if counted:
        squares.update(zip(counted, squared_norms(list(counted.values())), strict=True))
    # Stacking copies them, so that a caller's `+=` on one of the zeros leaves the others alone.
    return dict(zip(squares, torch.stack(list(squares.values())), strict=True))


def gradient_shards(
    names: Iterable[str], slices: Iterable[OptimizerSlice]
) -> dict[str, torch.Tensor]:
    """Flat views of this rank's gradients. Over all ranks, each element appears once."""
    wanted = set(names)
    return {
        part.shard.name: without_padding(part.master.grad.view(-1), part)
        for part in slices
        if part.shard.name in wanted and not part.is_copy and part.master.grad is not None
    }


def weight_checksums(
    names: Iterable[str], shards: Iterable[Shard]
) -> dict[tuple[str, tuple[int, ...]], int]:
    """The CRC-32 of each block of this rank's weights, by parameter name and offset."""
    wanted, checksums = set(names), {}
    for shard in shards:
        if shard.name in wanted:
            for offset, view in shard.views(shard.parameter.detach()):
                content = view.contiguous().view(-1).view(torch.uint8).cpu().numpy()
                checksums[shard.name, offset] = zlib.crc32(content.data)
    return checksums


def squared_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The squared norm of each flat tensor, in fp64, without synchronizing with the device."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).double().square()
    # On a CPU, `norm` sums in one pass, and is off by a percent for the largest tensors.
    return torch.stack([_dot_in_parts(tensor) for tensor in tensors]).double()


def _dot_in_parts(tensor: torch.Tensor, size: int = 1 << 20) -> torch.Tensor:
    if len(tensor) > size:
        return torch.stack([_dot_in_parts(part, size) for part in tensor.split(size)]).sum()
    tensor = tensor.float()
    return torch.dot(tensor, tensor)
