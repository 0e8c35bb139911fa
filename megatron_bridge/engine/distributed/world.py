"""This rank's device, its process groups, and our own few collectives."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from numpy.typing import NDArray

from megatron_bridge.core.run import Ranks
from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.compat.cpu import TensorsPassAsCuda

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The collectives here involve every rank, and cost nothing when there is only one."""

    device: torch.device
    ranks: Ranks
    groups: ProcessGroupCollection
    _group: Any
    """Ours alone, so that a hook's stray collective cannot pair up with one of ours."""
    background_group: Any
    """On Gloo, for the thread that writes checkpoints."""

    def sum(self, values: torch.Tensor) -> list[float]:
        if self.ranks.world_size > 1:
            dist.all_reduce(values, group=self._group)
        return values.tolist()

    def maximise(self, values: torch.Tensor) -> None:
        """In place, and without a read from the device."""
        if self.ranks.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self._group)

    def gather_rows(self, row: Sequence[float]) -> NDArray[np.float64]:
        """Every rank's row. All rows have one length."""
        mine = torch.tensor(row, dtype=torch.float64, device=self.device)
        rows = mine.new_empty(self.ranks.world_size * len(row))
        versions.all_gather_single(rows, mine, group=self._group)
        return rows.view(self.ranks.world_size, -1).cpu().numpy()

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value. Slow: not for an ordinary step."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_for_hook(self, value: T) -> list[T]:
        """On the default group, like any collective of a hook's."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        """The main rank's value. Slow, too."""
        return self.from_rank(value, 0)

    def from_rank(self, value: T, rank: int) -> T:
        box = [value]
        if self.ranks.world_size > 1:
            dist.broadcast_object_list(box, src=rank, group=self._group)
        return box[0]

    def constructing(self) -> AbstractContextManager[Any]:
        """The context in which to construct Megatron's models and optimizers."""
        return TensorsPassAsCuda() if self.device.type == "cpu" else nullcontext()

    def private_randomness(self) -> AbstractContextManager[Any]:
        """A context that leaves the random generators as it found them."""
        return fork_rng(self.device)

    def reseed(self, seed: int, *, tensor_parallel_stream: bool = False) -> None:
        """Seed the stream that tensor-parallel ranks share and, if asked, each rank's own."""
        torch.default_generator.manual_seed(seed)
        if tensor_parallel_stream:
            tensor_parallel.model_parallel_cuda_manual_seed(seed)
        elif self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def fork_rng(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
