"""Maps our parameters to Hugging Face transformers' tensors, and our config to config.json."""

import itertools
import re
from dataclasses import dataclass
from typing import Any, Self

import torch

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.shapes import weight_shapes
from megatron_bridge.errors import InputError
from megatron_bridge.families.hf_config import family_of
from megatron_bridge.families.spec import Family
from megatron_bridge.models.export_family import config_of, family_to_export, has_gqa

_IN_A_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")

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
    factor: int = 1
    """What transformers' values are, as a multiple of ours."""

    @property
    def shape(self) -> Shape:
        shape = sum(map(len, self.rows)), *self.columns
        return shape[::-1] if self.transposed else shape

    def take_rows(self, ours: torch.Tensor) -> torch.Tensor:
        return torch.cat([ours[rows.start : rows.stop] for rows in self.rows])

    def convert(self, ours: torch.Tensor) -> torch.Tensor:
        rows = self.take_rows(ours)
        if self.factor != 1:
            rows *= self.factor
        return rows.T.contiguous() if self.transposed else rows


class WeightMap:
    def __init__(self, model: ModelConfig, vocab_size: int, family: Family | None = None) -> None:
        """By default, `family` is the one as which transformers computes the same."""
        self.model = model = model.model_copy(update={"layers": None})
        self.vocab_size = vocab_size
        self.family, self._theirs = (family, model) if family else family_to_export(model)
        self.shapes: dict[str, Shape] = weight_shapes(model, vocab_size)
        self.parts: dict[str, list[HFTensor]] = {}
        """The tensors that make up each of our weights, by its name before any patch."""
        all_shapes = (
            self.shapes if self._theirs is model else weight_shapes(self._theirs, vocab_size)
        )
        for name, shape in all_shapes.items():
            self._add(name, shape, self.their_names(name))
        self.zeros: list[HFTensor] = [
            t for name in all_shapes if name not in self.shapes for t in self.parts.pop(name)
        ]
        """Tensors that only transformers' model has, and that leave its outputs as ours."""

    @classmethod
    def of_pretrained(cls, model: ModelConfig, vocab_size: int) -> Self:
        """For the files of `model.pretrained`, whose vocabulary may be smaller than the run's."""
        family = family_of(model.pretrained_config or {})
        return cls(model, model.pretrained_vocab_size or vocab_size, family)

    def config(self) -> dict[str, Any]:
        return config_of(self._theirs, self.family, self.vocab_size)

    def their_names(self, name: str) -> list[str]:
        family, prefix, expert = self.family, "", _EXPERT.search(name)
        table: Any = family.modules
        inner = name
        if layer := _IN_A_LAYER.fullmatch(name):
            table, prefix = family.layer_modules, f"{family.layer_prefix}.{layer[1]}."
            inner = _EXPERT.sub("{expert}", layer[2])
        module, _, kind = inner.rpartition(".")
        if inner not in table and module not in table:
            raise InputError(
                f"the family {family.name} has no name in transformers for {name}. "
                f"Add {module} to its {'layer_modules' if layer else 'modules'}."
            )
        theirs, suffix = (table[inner], "") if inner in table else (table[module], f".{kind}")
        names = [
            prefix + each + suffix for each in ([theirs] if isinstance(theirs, str) else theirs)
        ]
        return [each.replace("{expert}", expert[0]) for each in names] if expert else names

    def _add(self, name: str, shape: Shape, theirs: list[str]) -> None:
        if ".linear_qkv." in name and "attention" not in self.model.parts:
            kinds = self._query_key_value_rows()
            rows = kinds if len(theirs) > 1 else [tuple(itertools.chain(*kinds))]
        else:
            size = shape[0] // len(theirs)
            rows = [(range(start, start + size),) for start in range(0, shape[0], size)]
        transposed = self.family.transposed and len(shape) == 2 and bool(_IN_A_LAYER.match(name))
        # A gate of zeros, which only transformers' shared expert has, halves its output.
        is_halved = self._theirs is not self.model and ".shared_experts.linear_fc2." in name
        self.parts[name] = [
            HFTensor(their_name, their_rows, shape[1:], transposed, 2 if is_halved else 1)
            for their_name, their_rows in zip(theirs, rows, strict=True)
        ]

    def _query_key_value_rows(self) -> list[tuple[range, ...]]:
        """The rows of Q, K and V in `linear_qkv`, which Megatron interleaves by GQA group."""
        model, head = self.model, self.model.head_size
        heads_per_group = model.num_attention_heads // model.query_groups
        copies = 1 if has_gqa(self.family) else heads_per_group
        queries, keys, values = [], [], []
        for group in range(model.query_groups):
            key = (group * (heads_per_group + 2) + heads_per_group) * head
            queries.append(range(key - heads_per_group * head, key))
            keys += [range(key, key + head)] * copies
            values += [range(key + head, key + 2 * head)] * copies
        return [tuple(queries), tuple(keys), tuple(values)]
