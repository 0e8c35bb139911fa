"""Cheap fingerprints of weights, by which ranks compare their replicas."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from megatron_bridge.engine.distributed.shards import Shard

_WORDS_IN_A_ROW = 64


def fingerprint(values: torch.Tensor) -> torch.Tensor:
    """A position-weighted sum of the bits, modulo 2**64, in one pass that stays on the device."""
    content = values.detach().reshape(-1).view(torch.uint8)
    if content.storage_offset() % 8:
        content = content.clone()
    whole = len(content) - len(content) % (8 * _WORDS_IN_A_ROW)
    parts = [content[whole:].long()]
    if whole:
        parts.append(content[:whole].view(torch.int64).view(-1, _WORDS_IN_A_ROW).sum(1))
    sums = torch.cat(parts)
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=sums.device)).sum()


class EditLog:
    """Sums up the edits that hooks make to this rank's weights, as changes of their fingerprints.

    With a sharded optimizer, each update's all-gather makes the replicas equal again. An edit that
    only some ranks made would be half applied, and would show nowhere but here.
    """

    def __init__(self) -> None:
        self._shards: dict[str, Shard] = {}
        self._sums: dict[str, torch.Tensor] = {}
        """The edits so far, less the fingerprint that the weights had after the last of them."""

    def watch(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if shard.name not in self._shards:
                self._shards[shard.name] = shard
                self._sums[shard.name] = -fingerprint(shard.parameter)

    def restart(self) -> None:
        shards, self._shards = self._shards.values(), {}
        self.watch(shards)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What changes the weights inside this context is the trainer's doing."""
        for name, shard in self._shards.items():
            self._sums[name] += fingerprint(shard.parameter)
        yield
        for name, shard in self._shards.items():
            self._sums[name] -= fingerprint(shard.parameter)

    def of(self, name: str) -> torch.Tensor | int:
        """A number that is 0 for a parameter without edits, and equal for equal edits."""
        if name not in self._shards:
            return 0
        return 3 * (self._sums[name] + fingerprint(self._shards[name].parameter))
