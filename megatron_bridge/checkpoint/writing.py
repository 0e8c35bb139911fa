"""Writes a sharded checkpoint, and stages tensors in host memory for an asynchronous save.

torch.distributed.checkpoint plans the writes: each rank writes its own pieces, with no gather. Its
file writer pickles every record and keeps no checksums, so ours stores raw bytes and JSON instead.
"""

import itertools
import math
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from megatron_bridge.checkpoint.commit import commit, partial_folder
from megatron_bridge.checkpoint.index import StoredChunk, StoredTensor
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.engine.distributed.spans import Span, split_piece
from megatron_bridge.errors import SaveError

# A reader must checksum a whole chunk to use any of it, so this bounds its memory and wasted reads.
_LARGEST_CHUNK = 32 << 20
_ALIGNMENT = 64
_ROOM_TO_GROW = 1 << 20  # in the staging buffer, for hooks' tensors


def write_checkpoint(
    path: Path,
    spans: Iterable[Span],
    manifest: Manifest,
    group: Any,
    check_folder: Callable[[], None] = lambda: None,
) -> None:
    """A collective of `group`. Either the checkpoint is committed, or all raise `SaveError`.

    Each rank calls `check_folder` before it writes, and the main rank again before it commits.
    """
    try:
        save(
            {},
            storage_writer=_RawWriter(path, manifest, check_folder),
            planner=_SpanSavePlanner(spans),
            process_group=group,
        )
    except CheckpointException as failure:  # not an Exception, so few callers would catch it
        rank, (error, _) = min(failure.failures.items())
        raise SaveError(f"rank {rank} could not write {path}: {error}") from error


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _SpanSavePlanner(DefaultSavePlanner):
    """The inherited global plan checks that the ranks' pieces cover each tensor exactly once."""

    def __init__(self, spans: Iterable[Span]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._spans = spans
        self._views: dict[MetadataIndex, torch.Tensor] = {}

    def create_local_plan(self) -> SavePlan:
        items = []
        for whole in (piece for span in self._spans for piece in span.pieces()):
            for piece in split_piece(whole, _LARGEST_CHUNK):
                index = MetadataIndex(piece.key, piece.offset)
                self._views[index] = piece.view
                described = TensorWriteData(
                    ChunkStorageMetadata(torch.Size(piece.offset), piece.view.shape),
                    TensorProperties(dtype=piece.view.dtype),
                    torch.Size(piece.whole_shape),
                )
                items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=described))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._views[write_item.index]


class _RawWriter(StorageWriter):
    def __init__(self, path: Path, manifest: Manifest, check_folder: Callable[[], None]) -> None:
        self._path, self._manifest, self._check_folder = path, manifest, check_folder
        self._partial = partial_folder(path)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._check_folder()
        self._partial.mkdir(parents=True, exist_ok=True)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [
            replace(plan, storage_data=f"rank_{rank:05d}.bin") for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with (self._partial / plan.storage_data).open("wb") as file:
            for item in plan.items:
                view = planner.resolve_data(item)
                assert isinstance(view, torch.Tensor)
                content = view.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                chunk = StoredChunk(
                    offset=tuple(item.index.offset or ()),
                    shape=tuple(view.shape),
                    file=plan.storage_data,
                    start=file.tell(),
                    length=file.write(content),
                    crc32=zlib.crc32(content),
                )
                results.append(WriteResult(item.index, chunk.length, chunk))
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """On the main rank, once every rank's file is on disk."""
        index = {
            key: StoredTensor(
                dtype=dtype_name(tensor.properties.dtype), shape=tuple(tensor.size), chunks=[]
            )
            for key, tensor in sorted(metadata.state_dict_metadata.items())
            if isinstance(tensor, TensorStorageMetadata)
        }
        for result in itertools.chain(*results):
            index[result.index.fqn].chunks.append(result.storage_data)
        self._check_folder()
        commit(self._path, index, self._manifest)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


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
