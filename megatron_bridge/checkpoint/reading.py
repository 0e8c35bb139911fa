"""Reads any part of a checkpoint's tensors, whichever layout wrote them. Nothing is unpickled."""

import functools
import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megatron_bridge.checkpoint.chunks import StoredChunk, check_whole, covers_once, read_chunk
from megatron_bridge.checkpoint.index import open_index
from megatron_bridge.checkpoint.manifest import Damaged, Manifest
from megatron_bridge.core.split_linear import LORA_FORMULA, LORA_TENSORS, Merges, is_lora
from megatron_bridge.core.state_encoding import dtype_named
from megatron_bridge.engine.distributed.spans import Piece, Span
from megatron_bridge.errors import InputError
from megatron_bridge.storage.locations import Location, RemotePath

_REQUESTS_AT_ONCE = 8

T = TypeVar("T")
U = TypeVar("U")
_Copies = list[tuple[torch.Tensor, ReadItem]]


class StoredTensors:
    """One rank's access to a checkpoint. No call here is a collective.

    A rank checks the parts of the index that it reads. Rank 0 also checks the rest, for the job.
    """

    def __init__(self, path: Location, manifest: Manifest) -> None:
        self.path = path
        is_main = not dist.is_initialized() or dist.get_rank() == 0
        self.index = open_index(path, manifest, check_all=is_main)
        self.merges: Merges = manifest.merges or {}
        if manifest.merges is None:
            self._upgrade_first_release()

    def fill(self, spans: Iterable[Span]) -> None:
        """Copy the stored values into the spans, casting them to the spans' dtypes."""
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for span in spans:
            pieces[span.key] += span.pieces()
        for key in sorted(pieces):
            stored = self.index[key]
            for piece in pieces[key]:
                if stored.shape != piece.whole_shape:
                    raise InputError(
                        f"{self.path} holds {key} with the shape {stored.shape}, but this run's "
                        f"is {piece.whole_shape}. Use the model and patches that saved it."
                    )

        def look_up(key: str) -> list[StoredChunk]:
            return self.index[key].chunks_for((p.offset, p.view.shape) for p in pieces[key])

        needed = (
            (key, chunk, copies)
            for key, chunks in self._fetched(sorted(pieces), look_up)
            for chunk, copies in _plan_copies(key, pieces[key], chunks)
        )
        for (_, _, copies), values in self._fetched(needed, lambda each: self._read(*each[:2])):
            _copy(values, copies)

    def whole(self, key: str) -> torch.Tensor:
        stored = self.index[key]
        chunks = stored.chunks_for([([0] * len(stored.shape), stored.shape)])
        check_whole(self.path, key, stored.shape, chunks)
        tensor = torch.empty(stored.shape, dtype=dtype_named(stored.dtype))
        for chunk, values in self._fetched(chunks, functools.partial(self._read, key)):
            _block(tensor, chunk.offset, chunk.shape).copy_(values)
        return tensor

    def _fetched(self, items: Iterable[T], fetch: Callable[[T], U]) -> Iterator[tuple[T, U]]:
        """In order. A store is slow to answer each request, so several are sent ahead."""
        if not isinstance(self.path, RemotePath):
            yield from ((item, fetch(item)) for item in items)
            return
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            sent = ((item, pool.submit(fetch, item)) for item in items)
            waiting = deque(itertools.islice(sent, _REQUESTS_AT_ONCE))
            while waiting:
                item, answer = waiting.popleft()
                yield item, answer.result()
                waiting.extend(itertools.islice(sent, 1))

    def _read(self, key: str, chunk: StoredChunk) -> torch.Tensor:
        dtype = dtype_named(self.index[key].dtype)
        if chunk.length != math.prod(chunk.shape) * dtype.itemsize:
            raise Damaged(f"a chunk of {key} does not fit it")
        return torch.frombuffer(read_chunk(self.path, key, chunk), dtype=dtype).view(chunk.shape)

    def _upgrade_first_release(self) -> None:
        """The first release declared no merges, and marked LoRA by the names of its tensors.

        A LoRA subclass with another formula added the buffer `own_formula`, which no model has.
        """
        for key in list(self.index):
            if layer := re.fullmatch(r"weights/(.+)\.lora_scale", key):
                prefix = key.removesuffix("lora_scale")
                has_own_formula = self.index.pop(f"{prefix}own_formula", None) is not None
                stored = [name for name in LORA_TENSORS if prefix + name in self.index]
                if is_lora(layer[1], stored) and not has_own_formula:
                    self.merges[layer[1]] = ({"weight": LORA_FORMULA},)


def fill_from_chunks(
    key: str, pieces: Iterable[Piece], chunks: Sequence[Any], read: Callable[[Any], torch.Tensor]
) -> None:
    """Reshard one tensor: copy into `pieces` from the stored chunks that overlap them.

    A chunk has an `offset` and a `shape`. Each chunk that is needed is read once.
    """
    for chunk, copies in _plan_copies(key, pieces, chunks):
        _copy(read(chunk), copies)


def _plan_copies(
    key: str, pieces: Iterable[Piece], chunks: Sequence[Any]
) -> list[tuple[Any, _Copies]]:
    """The chunks that are needed, each with the places that its values go to."""
    blocks = [ChunkStorageMetadata(torch.Size(c.offset), torch.Size(c.shape)) for c in chunks]
    copies = defaultdict(list)
    for piece in pieces:
        stored = TensorStorageMetadata(TensorProperties(), torch.Size(piece.whole_shape), blocks)
        wanted = ChunkStorageMetadata(torch.Size(piece.offset), piece.view.shape)
        items = create_read_items_for_chunk_list(key, stored, [wanted])
        if not covers_once(wanted.sizes, ((item.dest_offsets, item.lengths) for item in items)):
            raise Damaged(f"part of {key} is missing")
        for item in items:
            copies[item.storage_index.index or 0].append((piece.view, item))
    return [(chunks[number], copies[number]) for number in sorted(copies)]


def _copy(values: torch.Tensor, copies: _Copies) -> None:
    for view, item in copies:
        source = _block(values, item.storage_offsets, item.lengths)
        _block(view, item.dest_offsets, item.lengths).copy_(source)


def _block(tensor: torch.Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True))]
