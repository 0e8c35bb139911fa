"""Loads any boxes of a checkpoint's tensors, whichever ranks wrote them. Nothing is unpickled."""

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from megatron_bridge.checkpoint.manifest import (
    Damaged,
    Index,
    Manifest,
    StoredTensor,
    read_chunk,
    read_index,
)
from megatron_bridge.core.split_linear import Merges
from megatron_bridge.engine.distributed.spans import Piece, Span
from megatron_bridge.errors import InputError


class StoredTensors:
    """One rank's access to a checkpoint. No call here is a collective."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.index: Index = read_index(path, manifest)
        self.merges: Merges = manifest.merges or {}
        if manifest.merges is None:
            self._upgrade_first_release()

    def fill(self, spans: Iterable[Span]) -> None:
        """Copy the stored values into the spans, converting their type."""
        pieces = [piece for span in spans for piece in span.pieces()]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load(
                    {},
                    storage_reader=_RawReader(self),
                    planner=_SpanLoadPlanner(self, pieces),
                    no_dist=True,
                )
        except CheckpointException as failure:
            ((error, _),) = failure.failures.values()
            raise error from None

    def whole(self, key: str) -> torch.Tensor:
        stored = self.index[key]
        tensor = torch.empty(stored.shape, dtype=dtype_named(stored.dtype))
        self.fill([Span.of_tensor(key, tensor)])
        return tensor

    def _upgrade_first_release(self) -> None:
        """The first release declared no merges, and marked LoRA by the names of its tensors.

        A LoRA subclass with another formula added the buffer `own_formula`, which no model has.
        """
        for key in list(self.index):
            if layer := re.fullmatch(r"weights/(.+)\.lora_scale", key):
                prefix = key.removesuffix("lora_scale")
                has_own_formula = self.index.pop(f"{prefix}own_formula", None) is not None
                is_whole = all(prefix + n in self.index for n in ("weight", "lora_a", "lora_b"))
                if is_whole and not has_own_formula:
                    self.merges[layer[1]] = ({"weight": "weight + lora_scale * (lora_b @ lora_a)"},)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(
            f"the checkpoint holds tensors of type {name}. Upgrade torch to read them."
        )
    return dtype


def _describe(stored: StoredTensor) -> TensorStorageMetadata:
    return TensorStorageMetadata(
        TensorProperties(dtype=dtype_named(stored.dtype)),
        torch.Size(stored.shape),
        [ChunkStorageMetadata(torch.Size(c.offset), torch.Size(c.shape)) for c in stored.chunks],
    )


def _box(tensor: torch.Tensor, offsets: torch.Size, lengths: torch.Size) -> torch.Tensor:
    return tensor[tuple(slice(at, at + n) for at, n in zip(offsets, lengths, strict=True))]


class _SpanLoadPlanner(DefaultLoadPlanner):
    def __init__(self, stored: StoredTensors, pieces: list[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._stored, self._pieces = stored, pieces

    def create_local_plan(self) -> LoadPlan:
        items: list[ReadItem] = []
        for number, piece in enumerate(self._pieces):
            stored = self._stored.index[piece.key]
            if stored.shape != piece.whole_shape:
                raise InputError(
                    f"{self._stored.path} holds {piece.key} with the shape {stored.shape}, but "
                    f"this run's is {piece.whole_shape}. Use the model and patches that saved it."
                )
            wanted = ChunkStorageMetadata(torch.Size(piece.offset), piece.view.shape)
            reads = create_read_items_for_chunk_list(piece.key, _describe(stored), [wanted])
            if sum(math.prod(read.lengths) for read in reads) != piece.view.numel():
                raise Damaged(f"part of {piece.key} is missing")
            destination = MetadataIndex(piece.key, piece.offset, number)
            items += [dataclasses.replace(read, dest_index=destination) for read in reads]
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        view = self._pieces[read_item.dest_index.index or 0].view
        return _box(view, read_item.dest_offsets, read_item.lengths)


class _RawReader(StorageReader):
    def __init__(self, stored: StoredTensors) -> None:
        self._stored = stored

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata({})  # the planner reads the index itself, for the few keys that it needs

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        def source(item: ReadItem) -> tuple[str, int]:
            return item.storage_index.fqn, item.storage_index.index or 0

        for (key, number), items in itertools.groupby(sorted(plan.items, key=source), source):
            stored = self._stored.index[key]
            chunk = stored.chunks[number]
            content = read_chunk(self._stored.path, key, chunk)
            values = torch.frombuffer(content, dtype=dtype_named(stored.dtype)).view(chunk.shape)
            for item in items:
                planner.resolve_tensor(item).copy_(_box(values, item.storage_offsets, item.lengths))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: Metadata, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
