"""Writes a sharded checkpoint, and stages tensors in host memory for an asynchronous save.

Each rank writes its own pieces, tells the main rank where they are, and hears how the save ended.
So what a rank other than the main one sends and receives does not grow with the number of ranks.
"""

import itertools
import math
import pickle
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_bridge.checkpoint.chunks import StoredChunk, StoredTensor, covers_once
from megatron_bridge.checkpoint.home import Destination, LocalDestination
from megatron_bridge.checkpoint.index import Index
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.core.state_encoding import dtype_name
from megatron_bridge.engine.distributed.spans import Span, split_piece
from megatron_bridge.errors import SaveError
from megatron_bridge.storage.locations import Location

# A reader must checksum a whole chunk to use any of it, so this bounds its memory and wasted reads.
_LARGEST_CHUNK = 32 << 20
_ALIGNMENT = 64
_ROOM_TO_GROW = 1 << 20  # in the staging buffer, for hooks' tensors

_Written = dict[tuple[str, str, tuple[int, ...]], list[tuple[Any, ...]]]
"""By a tensor's key, dtype and shape: the fields of its chunks, which pickle fast as tuples."""
_Failure = tuple[int, Exception]


def write_checkpoint(
    path: Location,
    spans: Iterable[Span],
    manifest: Manifest,
    group: Any,
    check_folder: Callable[[], None] = lambda: None,
    destination: Destination | None = None,
) -> None:
    """A collective of `group`. Either the checkpoint is committed, or all raise `SaveError`.

    Each rank calls `check_folder` before it writes, and the main rank again before it commits.
    By default the destination is the local folder `path`.
    """
    rank, size = (
        (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    )
    destination = destination or LocalDestination(Path(str(path)))
    report: _Written | Exception
    try:
        check_folder()
        report = _write_pieces(destination, f"rank_{rank:05d}.bin", list(spans))
    except Exception as error:
        report = _sendable(error)

    def finish(reports: list[Any]) -> _Failure | None:
        for sender, each in enumerate(reports):
            if isinstance(each, Exception):
                return sender, each
        try:
            index = _index_of(reports)
            check_folder()
            destination.commit(index, manifest)
        except Exception as error:
            return 0, _sendable(error)
        return None

    outcome: list[_Failure | None] = [None]
    if rank == 0:  # not `gather_object`, which tells every rank the size of every report
        outcome = [finish([report, *(_receive(sender, group) for sender in range(1, size))])]
    else:
        dist.send_object_list([report], group=group, group_dst=0)
    if size > 1:
        dist.broadcast_object_list(outcome, group=group, group_src=0)
    if failure := outcome[0]:
        culprit, cause = failure
        raise SaveError(f"rank {culprit} could not write {path}: {cause}") from cause
    if rank != 0:
        destination.note_commit()


def _write_pieces(destination: Destination, name: str, spans: list[Span]) -> _Written:
    written: _Written = {}

    def contents() -> Iterator[memoryview]:
        start = 0
        for whole in (piece for span in spans for piece in span.pieces()):
            tensor = whole.key, dtype_name(whole.view.dtype), whole.whole_shape
            for piece in split_piece(whole, _LARGEST_CHUNK):
                content = piece.view.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                place = name, start, len(content), zlib.crc32(content)
                chunk = piece.offset, tuple(piece.view.shape), *place
                written.setdefault(tensor, []).append(chunk)
                start += len(content)
                yield content

    destination.write(name, contents(), sum(_sizes(spans)))
    return written


def _index_of(reports: list[_Written]) -> Index:
    """If several ranks wrote the same block, the lowest one's copy counts."""
    blocks: dict[tuple[str, str, tuple[int, ...]], dict[Any, StoredChunk]] = {}
    for report in reversed(reports):
        for tensor, chunks in report.items():
            blocks.setdefault(tensor, {}).update((each[:2], StoredChunk(*each)) for each in chunks)
    index: Index = {}
    for (key, dtype, shape), by_box in sorted(blocks.items()):
        if key in index or not covers_once(shape, by_box):
            raise ValueError(f"the ranks' pieces of {key} do not cover it exactly once")
        index[key] = StoredTensor(dtype, shape, [by_box[box] for box in sorted(by_box)])
    return index


def _receive(sender: int, group: Any) -> Any:
    box = [None]
    dist.recv_object_list(box, group=group, group_src=sender)
    return box[0]


def _sendable(error: Exception) -> Exception:
    """An error that could not be sent would leave the other ranks waiting."""
    with suppress(Exception):
        pickle.loads(pickle.dumps(error))
        return error
    return RuntimeError(str(error))


class StagingBuffer:
    """Host memory for a snapshot, kept between saves: page faults cost more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False
        self._preparation: threading.Thread | None = None

    def reserve(self, spans: list[Span]) -> None:
        """Allocate enough memory for these spans in a thread, while training continues."""
        self._wait()
        if (size := sum(_sizes(spans))) > len(self._memory):
            self.release()
            self._preparation = threading.Thread(target=self._allocate, args=(size,), daemon=True)
            self._preparation.start()

    def copy(self, spans: list[Span]) -> list[Span]:
        """Copies of the spans in this buffer. They are valid until the next call."""
        self._wait()
        sizes = _sizes(spans)
        if sum(sizes) > len(self._memory):
            self.release()
            self._allocate(sum(sizes))
        copies = []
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
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False

    def _allocate(self, size: int) -> None:
        array = np.empty(size + _ROOM_TO_GROW, np.uint8)
        array[::4096] = 0  # touches each page, and NumPy releases the GIL meanwhile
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


def _sizes(spans: list[Span]) -> list[int]:
    return [math.ceil(span.values.nbytes / _ALIGNMENT) * _ALIGNMENT for span in spans]
