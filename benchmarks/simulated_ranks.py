"""A torch.distributed backend whose ranks are threads, and which counts each rank's bytes.

A rank's count is the size of the tensors that it gives to a collective, plus those that it gets.
Only some ranks need run: in a collective, an absent rank gives what the last running rank gives.
"""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.futures import Future

_PATIENCE = 900  # seconds


class SimulatedRanks(dist.ProcessGroup):
    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self.exchanged: Counter[int] = Counter()
        self._thread = threading.local()
        self._mail = [queue.SimpleQueue[torch.Tensor]() for _ in range(size)]  # by sender

    def run(self, work: Callable[[int], Any], ranks: Sequence[int]) -> dict[int, Any]:
        """Call `work` as each of these ranks, all at once."""
        self._given: dict[int, Any] = {}
        self._barrier = threading.Barrier(len(ranks), timeout=_PATIENCE)
        self._last = ranks[-1]

        def as_rank(rank: int) -> Any:
            self._thread.rank = rank
            return work(rank)

        with ThreadPoolExecutor(len(ranks)) as threads:
            results = {rank: threads.submit(as_rank, rank) for rank in ranks}
            try:
                for result in as_completed(results.values()):
                    result.result()
            finally:
                self._barrier.abort()
        return {rank: result.result() for rank, result in results.items()}

    def rank(self) -> int:
        return getattr(self._thread, "rank", 0)

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> Any:
        (tensor,) = tensors
        with self._meeting(tensor.clone(), 2 * tensor.nbytes) as given:
            parts = torch.stack([given(rank) for rank in range(self.size())])
            tensor.copy_(parts.sum(0) if options.reduceOp == dist.ReduceOp.SUM else parts.amax(0))
        return _done()

    def broadcast(self, tensors: list[torch.Tensor], options: Any) -> Any:
        (tensor,) = tensors
        with self._meeting(tensor, tensor.nbytes) as given:
            tensor.copy_(given(options.rootRank))
        return _done()

    def allgather(self, outputs: list[Any], inputs: list[torch.Tensor], options: Any) -> Any:
        """Also a gather, in which all ranks but one have no outputs."""
        wanted = list(outputs[0]) if outputs else []
        with self._meeting(inputs[0], inputs[0].nbytes * (1 + len(wanted))) as given:
            for rank, output in enumerate(wanted):
                output.copy_(given(rank))
        return _done()

    gather = allgather

    def _allgather_base(self, output: torch.Tensor, tensor: torch.Tensor, options: Any) -> Any:
        return self.allgather([output.view(self.size(), -1)], [tensor], options)

    all_gather_single = _allgather_base

    def scatter(self, outputs: list[torch.Tensor], inputs: list[Any], options: Any) -> Any:
        parts = inputs[0] if inputs else []
        with self._meeting(parts, outputs[0].nbytes * (1 + len(parts))) as given:
            outputs[0].copy_(given(options.rootRank)[self.rank()])
        return _done()

    def send(self, tensors: list[torch.Tensor], destination: int, tag: int) -> Any:
        assert destination == 0
        self.exchanged[self.rank()] += tensors[0].nbytes
        self._mail[self.rank()].put(tensors[0].clone())
        return _done()

    def recv(self, tensors: list[torch.Tensor], source: int, tag: int) -> Any:
        self.exchanged[self.rank()] += tensors[0].nbytes
        tensors[0].copy_(self._mail[source].get(timeout=_PATIENCE))
        return _done()

    @contextmanager
    def _meeting(self, value: Any, size: int) -> Iterator[Callable[[int], Any]]:
        self.exchanged[self.rank()] += size
        self._given[self.rank()] = value
        self._barrier.wait()
        yield lambda rank: self._given.get(rank, self._given[self._last])
        self._barrier.wait()


@contextmanager
def simulated_ranks(size: int) -> Iterator[SimulatedRanks]:
    """Makes them the default process group."""
    ranks = SimulatedRanks(size)
    dist.Backend.register_backend("simulated", lambda *_: ranks, devices=["cpu"])
    dist.init_process_group("simulated", store=dist.HashStore(), rank=0, world_size=size)
    try:
        yield ranks
    finally:
        dist.destroy_process_group()


def _done() -> Any:
    future: Future[None] = Future()
    future.set_result(None)
    return _create_work_from_future(future)
