"""The one copy of a rank's state that a background save writes from."""

import itertools
from dataclasses import replace

import torch

from megatron_bridge.checkpoint.pieces import Span

_ALIGNMENT = 64


class Staging:
    """Keeps its host memory between saves: touching new pages costs many times the copy itself."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False

    def copy(self, spans: list[Span]) -> list[Span]:
        """The same spans over a snapshot, which lasts until the next call."""
        sizes = [-(-span.values.nbytes // _ALIGNMENT) * _ALIGNMENT for span in spans]
        from_gpu = any(span.values.is_cuda for span in spans)
        if sum(sizes) > len(self._memory):
            self._allocate(sum(sizes), pin=from_gpu)
        copies = []
        for span, start in zip(spans, itertools.accumulate(sizes, initial=0), strict=False):
            values = self._memory[start : start + span.values.nbytes].view(span.values.dtype)
            copies.append(replace(span, values=values.copy_(span.values, non_blocking=True)))
        if from_gpu:
            torch.cuda.synchronize()
        return copies

    def release(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory, self._is_pinned = torch.empty(0, dtype=torch.uint8), False

    def _allocate(self, size: int, pin: bool) -> None:
        self.release()
        # Pages that are never touched cost nothing, and a hook's growing state then fits.
        self._memory = torch.empty(size + (1 << 20), dtype=torch.uint8)
        if pin:  # not `pin_memory`, whose allocator rounds the size up to a power of two
            address, length = self._memory.data_ptr(), len(self._memory)
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, length, 0))
            self._is_pinned = True
