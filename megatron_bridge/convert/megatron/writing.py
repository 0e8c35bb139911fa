"""Writes weights as a checkpoint that `megatron.core.dist_checkpointing.load` reads.

`torch.distributed.checkpoint.save` needs every shape before it writes the first tensor, so the
records are written here, and described with its classes.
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
from megatron_bridge.convert.megatron.index import (
    BACKEND,
    COMMON,
    CONFIG,
    LAYERS,
    METADATA,
    split_layer,
    with_fused_norms,
)
from megatron_bridge.engine.distributed.spans import Piece, split_piece
from megatron_bridge.errors import InputError
from megatron_bridge.storage.durable import write_durably

_DATA = "__0_0.distcp"
# A rank reads a record whole, however little of it that rank needs.
_RECORD_BYTES = 1 << 25
_CONFIG = {
    "sharded_backend": BACKEND,
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write_megatron_checkpoint(
    weights: Mapping[str, Callable[[], torch.Tensor]], model: ModelConfig, out: Path
) -> None:
    """`weights` loads whole tensors by our names. Each is loaded once, and keeps its type.

    The vocabulary stays unpadded: Megatron pads it as it loads.
    """
    out.mkdir(exist_ok=True)
    layers = model.num_layers
    copies = Counter(split_layer(name)[1] for name in weights)
    with (out / _DATA).open("wb") as file:
        records = _DataFile(file)
        for name, load in weights.items():
            number, stacked = split_layer(name)
            if number is not None and copies[stacked] == layers:
                records.add_tensor(with_fused_norms(stacked), load(), (number,), (layers,))
            else:
                records.add_tensor(with_fused_norms(name), load(), (), ())
        for key in list(_extra_states(list(records.contents), layers)):
            records.add_object(key, [None])
        file.flush()
        os.fsync(file.fileno())
    write_durably(out / METADATA, pickle.dumps(records.metadata()))
    torch.save({}, common := io.BytesIO())
    write_durably(out / COMMON, common.getvalue())
    write_durably(out / CONFIG, json.dumps(_CONFIG).encode())  # marks it as complete


def _extra_states(keys: list[str], layers: int) -> Iterator[str]:
    """Where Transformer Engine keeps its FP8 scales. Megatron asks for them under any spec."""
    modules = {key.rpartition(".")[0] for key in keys if key.startswith("decoder.")}
    for module in sorted({*modules, f"{LAYERS}self_attention.core_attention"}):
        is_stacked = module.startswith(LAYERS) and split_layer(module)[0] is None
        count = layers if is_stacked else 1
        yield from (f"{module}._extra_state/shard_{number}_{count}" for number in range(count))


class _DataFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[MetadataIndex, _StorageInfo] = {}
        self.contents: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}

    def add_tensor(
        self, key: str, tensor: torch.Tensor, at: tuple[int, ...], stack: tuple[int, ...]
    ) -> None:
        """`tensor` lies `at` that index of leading axes whose shape is `stack`."""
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
        for piece in split_piece(whole, _RECORD_BYTES):
            # A copy, since saving a view would save all of its storage.
            values = piece.view[(None,) * len(at)].clone(memory_format=torch.contiguous_format)
            offset = torch.Size([*at, *piece.offset])
            self._append(MetadataIndex(key, offset, len(stored.chunks)), values)
            stored.chunks.append(ChunkStorageMetadata(offset, values.shape))

    def add_object(self, key: str, value: object) -> None:
        self.contents[key] = BytesStorageMetadata()
        self._append(MetadataIndex(key), value)

    def metadata(self) -> Metadata:
        return Metadata(self.contents, storage_data=self._places)

    def _append(self, index: MetadataIndex, value: object) -> None:
        start = self._file.tell()
        torch.save(value, self._file)
        self._places[index] = _StorageInfo(_DATA, start, self._file.tell() - start)
