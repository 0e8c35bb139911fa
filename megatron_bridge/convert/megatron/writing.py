"""Writes weights as a checkpoint that `megatron.core.dist_checkpointing.load` reads.

`torch.distributed.checkpoint.save` needs every shape before it writes the first tensor, so this
module writes the chunks itself, and describes them with torch's metadata classes.
"""

import io
import json
import os
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.convert.megatron import index
from megatron_bridge.engine.distributed.spans import Piece, split_piece
from megatron_bridge.errors import InputError
from megatron_bridge.storage.durable import write_durably

_DATA = "__0_0.distcp"
# A rank reads a whole chunk, however little of it the rank needs.
_LARGEST_CHUNK = 1 << 25
_CONFIG = {
    "sharded_backend": index.BACKEND,
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write_megatron_checkpoint(
    weights: Mapping[str, Callable[[], torch.Tensor]], model: ModelConfig, out: Path
) -> None:
    """`weights` has a loader for each parameter name. Each is called once, and its dtype is kept.

    The vocabulary stays unpadded: Megatron pads it as it loads.
    """
    out.mkdir(exist_ok=True)
    layers = model.num_layers
    copies = Counter(index.split_layer(name)[1] for name in weights)
    with (out / _DATA).open("wb") as file:
        data = _DataFile(file)
        for name, load in weights.items():
            number, stacked = index.split_layer(name)
            if number is not None and copies[stacked] == layers:
                data.add_tensor(index.with_fused_norms(stacked), load(), (number,), (layers,))
            else:
                data.add_tensor(index.with_fused_norms(name), load(), (), ())
        for key in _extra_states(list(data.contents), layers):
            data.add_object(key, [None])
        file.flush()
        os.fsync(file.fileno())
    metadata = Metadata(data.contents, storage_data=data.places)
    write_durably(out / index.METADATA, pickle.dumps(metadata))
    common = io.BytesIO()
    torch.save({}, common)
    write_durably(out / index.COMMON, common.getvalue())
    write_durably(out / index.CONFIG, json.dumps(_CONFIG).encode())  # marks it as complete


def _extra_states(keys: list[str], layers: int) -> Iterator[str]:
    """The keys of Transformer Engine's FP8 scales. Megatron asks for them with any layer spec."""
    modules = {key.rpartition(".")[0] for key in keys if key.startswith("decoder.")}
    for module in sorted({*modules, f"{index.LAYERS}self_attention.core_attention"}):
        is_stacked = module.startswith(index.LAYERS) and index.split_layer(module)[0] is None
        count = layers if is_stacked else 1
        yield from (f"{module}._extra_state/shard_{number}_{count}" for number in range(count))


class _DataFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.places: dict[MetadataIndex, _StorageInfo] = {}
        self.contents: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}

    def add_tensor(
        self, key: str, tensor: torch.Tensor, at: tuple[int, ...], stack: tuple[int, ...]
    ) -> None:
        """Store `tensor` at the index `at` of a stack of tensors, whose shape is `stack`."""
        size = torch.Size([*stack, *tensor.shape])
        described = TensorStorageMetadata(TensorProperties(dtype=tensor.dtype), size, [])
        stored = self.contents.setdefault(key, described)
        assert isinstance(stored, TensorStorageMetadata)
        if stored.size != size:
            raise InputError(
                f"Megatron stacks the layers of {key}, but their shapes differ. "
                "Export a model whose layers are alike."
            )
        whole = Piece(key, tuple(tensor.shape), (0,) * tensor.ndim, tensor.detach().cpu())
        for piece in split_piece(whole, _LARGEST_CHUNK):
            # A copy, since saving a view would save all of its storage.
            values = piece.view[(None,) * len(at)].clone(memory_format=torch.contiguous_format)
            offset = torch.Size([*at, *piece.offset])
            self._append(MetadataIndex(key, offset, len(stored.chunks)), values)
            stored.chunks.append(ChunkStorageMetadata(offset, values.shape))

    def add_object(self, key: str, value: object) -> None:
        self.contents[key] = BytesStorageMetadata()
        self._append(MetadataIndex(key), value)

    def _append(self, place: MetadataIndex, value: object) -> None:
        start = self._file.tell()
        torch.save(value, self._file)
        self.places[place] = _StorageInfo(_DATA, start, self._file.tell() - start)
