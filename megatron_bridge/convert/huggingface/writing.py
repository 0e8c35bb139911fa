"""Writes a whole model for transformers: sharded safetensors and config.json."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from megatron_bridge.convert.destination import write_json
from megatron_bridge.convert.huggingface.reading import PretrainedWeights
from megatron_bridge.core.state_encoding import dtype_name
from megatron_bridge.errors import InputError
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.storage.hub import CONFIG, WEIGHTS, WEIGHTS_INDEX, Repository

Weights = Mapping[str, Callable[[], torch.Tensor]]

# A shard is written from memory in one call, so this bounds the memory that an export needs.
_LARGEST_SHARD = 2 << 30
_CONTACTS = "esm.contact_head.regression"

_log = logging.getLogger(__name__)


def hf_tensors(
    weights: Weights, weight_map: WeightMap, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parts in weight_map.parts.items():
        ours = weights[name]()
        for part in parts:
            yield part.name, part.convert(ours)
    for part in weight_map.zeros:
        yield part.name, torch.zeros(part.shape, dtype=dtype)


def write_model(
    weights: Weights,
    weight_map: WeightMap,
    dtype: torch.dtype,
    token_ids: Mapping[str, Any],
    out: Path,
) -> None:
    shards: list[list[str]] = []
    held = _esm_extra_tensors(weight_map) if weight_map.family._frequencies else {}
    held_bytes = total_bytes = sum(tensor.nbytes for tensor in held.values())

    def write_shard() -> None:
        write_tensors(held, out / str(len(shards)))  # renamed once the number of shards is known
        shards.append(list(held))
        held.clear()

    for name, tensor in hf_tensors(weights, weight_map, dtype):
        if held and held_bytes + tensor.nbytes > _LARGEST_SHARD:
            write_shard()
            held_bytes = 0
        held[name] = tensor
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_shard()
    _name_shards(shards, total_bytes, out)
    dtypes = dict.fromkeys(
        ["dtype", "torch_dtype"], dtype_name(dtype)
    )  # also transformers 4's name
    write_json(out / CONFIG, {**weight_map.config(), **token_ids, **dtypes})


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # safetensors reports a full disk this way
        raise OSError(str(error)) from error


def _name_shards(shards: list[list[str]], total_bytes: int, out: Path) -> None:
    if len(shards) == 1:
        (out / "0").rename(out / WEIGHTS)
        return
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (out / str(number)).rename(out / file)
        places |= dict.fromkeys(names, file)
    write_json(out / WEIGHTS_INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": places})


def _esm_extra_tensors(weight_map: WeightMap) -> dict[str, torch.Tensor]:
    """The RoPE frequencies and the contact head, which ESM-2 stores and a run does not train.

    The contact head and the unused position table come from the pretrained model, if there is one.
    """
    model, family = weight_map.model, weight_map.family
    tensors = {
        f"{_CONTACTS}.weight": torch.zeros(1, model.num_layers * model.num_attention_heads),
        f"{_CONTACTS}.bias": torch.zeros(1),
    }
    if model.pretrained and model.load_weights:
        base = Repository(model.pretrained, model.pretrained_revision, may_download=False)
        try:
            stored = WeightMap.of_pretrained(model, weight_map.vocab_size)
            unused = PretrainedWeights(base.weight_files(), stored).unused_tensors()
        except InputError:
            _log.warning(
                "%s is not on this machine, so the export's contact head is zero.", base.name
            )
        else:
            tensors |= {
                name: tensor
                for name, tensor in unused.items()
                if name.startswith(_CONTACTS) or model.positions in tensor.shape[:2]
                if not name.endswith(".inv_freq")
            }
    exact = 1 / model.rotary_base ** (torch.arange(0, model.head_size, 2) / model.head_size)
    for layer in range(model.num_layers):
        name = f"{family.layer_prefix}.{layer}.{family._frequencies}"
        tensors[name] = torch.tensor(model.stored_frequencies or exact.tolist())
    return tensors
