"""This rank's device and process groups, and the trainer's own collectives."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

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
H = TypeVar("H", bound=Hashable)
N = TypeVar("N", np.int64, np.float64)

_OPERATORS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


@dataclass(frozen=True)
class World:
    """The collectives here involve every rank, and cost nothing when there is only one."""

    device: torch.device
    ranks: Ranks
    groups: ProcessGroupCollection
    _group: Any
    """Private, so that a hook's unmatched collective cannot pair up with one of the trainer's."""
    background_group: Any
    """On Gloo, for the thread that writes checkpoints."""

    def sum(self, values: torch.Tensor) -> list[float]:
        if self.ranks.world_size > 1:
            dist.all_reduce(values, group=self._group)
        return values.tolist()

    def maximise(self, values: torch.Tensor) -> None:
        """All-reduce with MAX, in place and without synchronizing with the device."""
        if self.ranks.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self._group)

    def all_reduce(self, row: NDArray[N], operator: Literal["sum", "max"]) -> NDArray[N]:
        values = torch.from_numpy(row).to(self.device, copy=True)
        if self.ranks.world_size > 1:
            dist.all_reduce(values, _OPERATORS[operator], group=self._group)
        return values.cpu().numpy()

    def gather_rows(self, row: NDArray[N]) -> NDArray[N]:
        """All-gather a row of numbers, which has the same length on every rank."""
        if self.ranks.world_size == 1:
            return row[None]
        mine = torch.from_numpy(row).to(self.device)
        rows = mine.new_empty(self.ranks.world_size * len(row))
        versions.all_gather_single(rows, mine, group=self._group)
        return rows.view(self.ranks.world_size, -1).cpu().numpy()

    def all_to_all(self, sent: torch.Tensor, sizes: list[int], coming: list[int]) -> torch.Tensor:
        """Send each rank its `sizes` elements of a flat tensor, and receive `coming` from each."""
        if self.ranks.world_size == 1:
            return sent
        received = sent.new_empty(sum(coming))
        dist.all_to_all_single(received, sent, coming, sizes, group=self._group)
        return received

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1), "sum")

    def lowest_rank(self, condition: bool) -> int | None:
        """The lowest rank on which `condition` holds, or None."""
        size = self.ranks.world_size
        mine = np.array([size - self.ranks.rank if condition else 0])
        distance = int(self.all_reduce(mine, "max")[0])
        return size - distance if distance else None

    def first(self, value: T | None) -> T | None:
        """The value of the lowest rank that has one."""
        rank = self.lowest_rank(value is not None)
        return None if rank is None else self.from_rank(value, rank)

    def collect(self, value: T | None) -> list[T]:
        """The values of the few ranks that have one, in the order of the ranks."""
        values = []
        while (rank := self.lowest_rank(value is not None)) is not None:
            values.append(self.from_rank(value, rank))
            if rank == self.ranks.rank:
                value = None
        return [each for each in values if each is not None]

    def union(self, items: Iterable[H]) -> list[H]:
        """All ranks' items, in the order of the ranks. What many ranks hold is sent only once."""
        unsent, union = list(dict.fromkeys(items)), []
        if self.ranks.world_size == 1:
            return unsent
        while (sent := self.first(unsent or None)) is not None:
            union += sent
            known = set(sent)
            unsent = [each for each in unsent if each not in known]
        return union

    def gather_objects(self, value: T) -> list[T]:
        """All-gather a Python object. It is slow, and its cost grows with the number of ranks."""
        return self._gather_objects(value, self._group)

    def gather_for_hook(self, value: T) -> list[T]:
        """Like `gather_objects`, but on the default group, like any collective of a hook."""
        return self._gather_objects(value, None)

    def _gather_objects(self, value: T, group: Any) -> list[T]:
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value, group=group)
        return values

    def from_main(self, value: T) -> T:
        """Broadcast a Python object from the main rank. Too slow for an ordinary step."""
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
        """A context that restores the random generators' states on exit."""
        return fork_rng(self.device)

    def reseed(self, seed: int, *, tensor_parallel_stream: bool = False) -> None:
        """Seed the RNG that tensor-parallel ranks share and, if asked, each rank's own RNG."""
        torch.default_generator.manual_seed(seed)
        if tensor_parallel_stream:
            tensor_parallel.model_parallel_cuda_manual_seed(seed)
        elif self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def fork_rng(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")
