"""The one copy of a rank's state that a background save writes from."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import torch

from megatron_bridge.engine.distributed.spans import Span

_ALIGNMENT = 64
_ROOM_TO_GROW = 1 << 20  # for hooks' tensors


class Staging:
    """Keeps its host memory between saves: touching new pages costs many times the copy itself."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False
        self._preparation: threading.Thread | None = None

    def reserve(self, spans: list[Span]) -> None:
        """Get the memory for spans like these ready, while training goes on."""
        self._wait()
        if (size := sum(_sizes(spans))) > len(self._memory):
            self.release()
            self._preparation = threading.Thread(target=self._allocate, args=(size,), daemon=True)
            self._preparation.start()

    def copy(self, spans: list[Span]) -> list[Span]:
        """The same spans over a snapshot, which lasts until the next call."""
        self._wait()
        sizes, copies = _sizes(spans), []
        if sum(sizes) > len(self._memory):
            self.release()
            self._allocate(sum(sizes))
        for span, start in zip(spans, itertools.accumulate(sizes, initial=0), strict=False):
            values = self._memory[start : start + span.values.nbytes].view(span.values.dtype)
            copies.append(replace(span, values=values.copy_(span.values, non_blocking=True)))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return copies

    def release(self) -> None:
        self._wait()
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory, self._is_pinned = torch.empty(0, dtype=torch.uint8), False

    def _allocate(self, size: int) -> None:
        array = np.empty(size + _ROOM_TO_GROW, np.uint8)
        array[::4096] = 0  # touches each page, and NumPy lets go of the GIL meanwhile
        memory = torch.from_numpy(array)
        if self._device.type == "cuda":
            # Not `pin_memory`, whose allocator rounds the size up to a power of two.
            with torch.cuda.device(self._device):
                status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0)
            torch.cuda.check_error(status)
            self._is_pinned = True
        self._memory = memory

    def _wait(self) -> None:
        if self._preparation is not None:
            self._preparation.join()
            self._preparation = None


def _sizes(spans: list[Span]) -> list[int]:
    return [-(-span.values.nbytes // _ALIGNMENT) * _ALIGNMENT for span in spans]
