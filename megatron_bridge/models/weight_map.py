"""Maps our parameters to Hugging Face transformers' tensors, and our config to config.json."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

import torch

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.errors import InputError
from megatron_bridge.families import ARCHITECTURES, Architecture
from megatron_bridge.families.hf_config import WINDOW_LAYERS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class HFTensor:
    """One of transformers' tensors, and the rows of our parameter that it holds."""

    name: str
    rows: tuple[range, ...]
    """In the order in which transformers stores them."""
    columns: Shape
    """Our parameter's shape after the first axis: empty for a vector."""
    transposed: bool

    @property
    def shape(self) -> Shape:
        shape = sum(map(len, self.rows)), *self.columns
        return shape[::-1] if self.transposed else shape

    def take_rows(self, ours: torch.Tensor) -> torch.Tensor:
        return torch.cat([ours[rows.start : rows.stop] for rows in self.rows])

    def convert(self, ours: torch.Tensor) -> torch.Tensor:
        rows = self.take_rows(ours)
        return rows.T.contiguous() if self.transposed else rows


class WeightMap:
    def __init__(self, model: ModelConfig, vocab_size: int) -> None:
        self.model, self.vocab_size = model, vocab_size
        self.architecture = architecture = _architecture_for(model)
        self.parts: dict[str, list[HFTensor]] = {}
        """The tensors that make up each of our parameters, by its name before any patch."""
        self.shapes: dict[str, Shape] = parameter_shapes(model, vocab_size)
        for name, shape in self.shapes.items():
            module, _, kind = name.rpartition(".")
            if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module):
                prefix = f"{architecture.body}.{architecture.layers}.{layer[1]}"
                inside = architecture.layer_modules[layer[2]]
                theirs = [f"{prefix}.{each}.{kind}" for each in inside]
                self._add(name, shape, theirs, architecture.transposed)
            elif name in architecture.head:
                self._add(name, shape, [architecture.head[name]])
            else:
                theirs = [f"{architecture.body}.{architecture.modules[module]}.{kind}"]
                self._add(name, shape, theirs)

    def config(self) -> dict[str, Any]:
        """RoPE is in transformers 4's format, which version 5 and other programs read too."""
        model, architecture = self.model, self.architecture
        keys = model.explicit()
        keys |= {"vocab_size": self.vocab_size, "max_position_embeddings": model.positions}
        if model.rope_scaling is not None and model.rope_scaling.rope_type == "linear":
            keys["rope_scaling"] = model.rope_scaling.model_dump(include={"rope_type", "factor"})
        return {
            "architectures": [architecture.model_class],
            "model_type": architecture.model_type,
            **{field: keys[key.name] for field, key in architecture.fields.items()},
            **architecture.required,
            **dict.fromkeys(architecture.dropouts, model.dropout),
            **(_window_layers(model) if architecture.chooses_window_layers else {}),
        }

    def _add(self, name: str, shape: Shape, theirs: list[str], transposed: bool = False) -> None:
        if ".linear_qkv." in name:
            kinds = self._query_key_value_rows()
            rows = kinds if len(theirs) > 1 else [tuple(itertools.chain(*kinds))]
        else:
            size = shape[0] // len(theirs)
            rows = [(range(start, start + size),) for start in range(0, shape[0], size)]
        self.parts[name] = [
            HFTensor(their_name, their_rows, shape[1:], transposed and len(shape) == 2)
            for their_name, their_rows in zip(theirs, rows, strict=True)
        ]

    def _query_key_value_rows(self) -> list[tuple[range, ...]]:
        """The rows of Q, K and V in `linear_qkv`, which Megatron interleaves by GQA group."""
        model, head = self.model, self.model.head_size
        heads_per_group = model.num_attention_heads // model.query_groups
        # An architecture without GQA computes the same with a copy of K and V for each head.
        copies = heads_per_group if "num_query_groups" in self.architecture.implied else 1
        queries, keys, values = [], [], []
        for group in range(model.query_groups):
            key = (group * (heads_per_group + 2) + heads_per_group) * head
            queries.append(range(key - heads_per_group * head, key))
            keys += [range(key, key + head)] * copies
            values += [range(key + head, key + 2 * head)] * copies
        return [tuple(queries), tuple(keys), tuple(values)]


def _architecture_for(model: ModelConfig) -> Architecture:
    keys = model.model_dump() | {"num_query_groups": None}  # any type can copy keys and values
    if model.head_size * model.num_attention_heads == model.hidden_size:  # the default head size
        keys["kv_channels"] = None
    candidates = [each for each in ARCHITECTURES.values() if each.family == model.family]
    original = (model.pretrained_config or {}).get("model_type")
    for each in sorted(candidates, key=lambda each: each.model_type != original):
        if all(keys[key] == value for key, value in each.implied.items()):
            return each
    implied = candidates[0].implied if candidates else {}
    unsupported = [key for key, value in implied.items() if keys[key] != value]
    raise InputError(
        f"transformers has no model of the family {model.family}"
        + (f" with {' and '.join(unsupported)}" if unsupported else "")
        + ". Use the checkpoint as it is, with `eval` or init_from."
    )


def _window_layers(model: ModelConfig) -> dict[str, Any]:
    original = model.pretrained_config or {}
    if model.sliding_window is None:
        return {"use_sliding_window": False}
    if original.get("use_sliding_window") and original.get("num_hidden_layers") == model.num_layers:
        return {field: original[field] for field in WINDOW_LAYERS if field in original}
    return {"use_sliding_window": True, "max_window_layers": 0}
