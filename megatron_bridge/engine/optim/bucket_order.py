"""Has every rank start DDP's reductions in one order."""

import functools
from collections.abc import Sequence
from typing import Any


class InOrder:
    """Megatron reduces each bucket once its gradients are ready, whichever comes first.

    A rank whose experts run one after another finishes its buckets in another order than one that
    groups them, and their collectives would pair up wrongly. So a bucket waits for those before it.
    """

    def __init__(self, groups: Sequence[Any]) -> None:
        self._groups, self._starts = groups, [group.start_grad_sync for group in groups]
        self._waiting: set[int] = set()
        for index, group in enumerate(groups):
            group.start_grad_sync = functools.partial(self._start, index)

    def _start(self, index: int, **options: Any) -> None:
        if self._groups[index].is_first_batch:  # Megatron then starts them all at the end, in order
            self._starts[index](**options)
            return
        self._waiting.add(index)
        while index in self._waiting and self._has_turn(index):
            self._waiting.remove(index)
            self._starts[index](**options)
            index += 1

    def _has_turn(self, index: int) -> bool:
        return index == 0 or self._groups[index - 1].grad_reduce_handle is not None
