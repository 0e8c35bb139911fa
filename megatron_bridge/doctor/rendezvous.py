"""An all-gather through the rendezvous store, with a timeout on every wait.

It uses no process group, so it works even when NCCL or Gloo is broken.
"""

import faulthandler
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar

from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed import DistError
from torch.distributed.rendezvous import rendezvous

from megatron_bridge.doctor.timeouts import call_with_timeout, wait_until
from megatron_bridge.errors import first_line
from megatron_bridge.placement import Placement

T = TypeVar("T")

# The extra time that a rank has to report that its own work timed out.
_GRACE_SECONDS = 10.0


class RendezvousError(Exception):
    """This rank cannot reach rank 0, and so cannot take part in the report."""


class StoreGroup:
    """The ranks that joined. Rank 0 collects each rank's result, and publishes all the results."""

    def __init__(self, placement: Placement, timeout: float, job_id: str) -> None:
        """Wait for the other ranks. All ranks adopt rank 0's `job_id`, which must be unique."""
        self._placement, self._timeout, self.job_id = placement, timeout, job_id
        self._round = 0
        self.present = list(range(placement.world_size))
        """The ranks that have answered every time so far."""
        deadline = time.monotonic() + timeout
        opened = call_with_timeout(timeout, lambda: _open_store(placement, timeout))
        if opened.value is None:
            reason = "no answer" if opened.is_stuck else opened.problem
            raise RendezvousError(f"cannot reach the rendezvous within {timeout:g} s ({reason})")
        self._store = opened.value
        with self._watched():
            self._join(deadline)

    def gather(self, work: Callable[[], T]) -> dict[int, T]:
        """The result of each rank that answers. `work` must return within the timeout."""
        store, rank = self._store, self._placement.rank
        self._round += 1
        key = f"{self.job_id}/{self._round}"
        deadline = time.monotonic() + self._timeout + _GRACE_SECONDS
        with self._watched():
            store.set(f"{key}/{rank}", pickle.dumps(work()))  # type: ignore[arg-type]
            if rank == 0:
                answered = self._ranks_that_set(key, deadline)
                packed = {each: store.get(f"{key}/{each}") for each in answered}
                # The results are nearly identical, so a thousand compress to about the size of one.
                store.set(key, zlib.compress(pickle.dumps(packed)))  # type: ignore[arg-type]
            packed = pickle.loads(zlib.decompress(self._await(key, deadline + _GRACE_SECONDS)))
        if rank not in packed:
            raise RendezvousError("answered after rank 0 had stopped waiting")
        self.present = list(packed)
        return {each: pickle.loads(answer) for each, answer in packed.items()}

    def leave(self) -> None:
        """Wait until rank 0 has reported, since a launcher kills all ranks when one fails.

        Rank 0 leaves last, since it may host the store.
        """
        with suppress(RendezvousError):
            self.gather(lambda: None)
            with self._watched():
                self._store.add(f"{self.job_id}/left/{self._placement.rank}", 1)
                if self._placement.rank == 0:
                    self._ranks_that_set(f"{self.job_id}/left", time.monotonic() + _GRACE_SECONDS)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        # The last resort, for a frozen store, or for a call that hangs holding the GIL.
        faulthandler.dump_traceback_later(2 * self._timeout + 3 * _GRACE_SECONDS, file=2, exit=True)
        try:
            yield
        except DistError as error:
            raise RendezvousError(f"lost the rendezvous ({first_line(error)})") from None
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _join(self, deadline: float) -> None:
        """torchrun's store keeps the keys of earlier attempts, so each rank takes a new number."""
        store, rank = self._store, self._placement.rank
        if rank > 0:
            ticket = store.add(f"ticket/{rank}", 1)
            self.job_id = self._await(f"name/{rank}/{ticket}", deadline).decode()
            store.set(f"{self.job_id}/here/{rank}", "")
            deadline = time.monotonic() + self._timeout + _GRACE_SECONDS
            self.present = pickle.loads(self._await(f"{self.job_id}/present", deadline))
            if rank not in self.present:
                raise RendezvousError("came after rank 0 had stopped waiting")
            return

        def answer(other: int) -> None:
            store.set(f"name/{other}/{store.add(f'ticket/{other}', 0)}", self.job_id)

        store.set(f"{self.job_id}/here/0", "")
        self.present = self._ranks_that_set(f"{self.job_id}/here", deadline, meanwhile=answer)
        store.set(f"{self.job_id}/present", pickle.dumps(self.present))  # type: ignore[arg-type]

    def _ranks_that_set(
        self, key: str, deadline: float, meanwhile: Callable[[int], None] = lambda rank: None
    ) -> list[int]:
        """The ranks that set `key` in time. `meanwhile` is called for each rank still missing."""
        waiting = set(self.present)

        def all_have() -> bool:
            for rank in sorted(waiting):
                if self._store.check([f"{key}/{rank}"]):
                    waiting.remove(rank)
                else:
                    meanwhile(rank)
            return not waiting

        wait_until(all_have, deadline)
        return [rank for rank in self.present if rank not in waiting]

    def _await(self, key: str, deadline: float) -> bytes:
        if not wait_until(lambda: self._store.check([key]), deadline):
            raise RendezvousError(f"had no answer from rank 0 within {self._timeout:g} s")
        return self._store.get(key)


def _open_store(placement: Placement, timeout: float) -> Store:
    if placement.world_size == 1:
        return HashStore()
    # A TCP store's host would wait for this many ranks, and not say which are missing.
    # A file store is deleted when this many have left.
    count = placement.world_size if placement.rendezvous.startswith("file:") else 1
    limit = timedelta(seconds=timeout)
    store, _, _ = next(rendezvous(placement.rendezvous, placement.rank, count, timeout=limit))
    return PrefixStore("megatron_bridge_doctor", store)
