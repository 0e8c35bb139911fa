"""How an optimizer sees the model: as separate matrices, where Megatron fuses several."""

import math
import re
from dataclasses import dataclass

BUCKET_ELEMENTS = 1 << 25
"""The most that a rank gathers and updates at once, unless one matrix is larger."""

_FUSED = re.compile(r"\.linear_(qkv|fc1)\.(?:\w+\.)*(?:weight|bias|lora_b)$")
_TABLE_OR_HEAD = re.compile(r"embed|(?:^|\.)(?:output_layer|lm_head|wte|wpe)\.weight$")


@dataclass(frozen=True)
class Matrix:
    """A whole parameter of any number of axes, or one projection's rows of a fused parameter."""

    name: str
    """The parameter's name, with a suffix such as `/query` for a part of it."""
    shape: tuple[int, ...]
    rows: tuple[range, ...] = ()
    """Its rows in the parameter, in order. Empty if it is all of the parameter."""

    @property
    def parameter(self) -> str:
        return self.name.rpartition("/")[0] if self.rows else self.name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def work(self) -> int:
        """Proportional to the cost of a Gram matrix, which most matrix optimizers compute."""
        return self.size * (min(self.shape) if len(self.shape) > 1 else 1)


@dataclass(frozen=True)
class FusedLayout:
    """How Megatron packs several projections into `linear_qkv` and `linear_fc1`."""

    heads: int
    query_groups: int
    head_size: int
    is_gated: bool

    def split(self, name: str, shape: tuple[int, ...]) -> list[Matrix]:
        parts: dict[str, list[range]] = {}
        if (fused := _FUSED.search(name)) and shape:
            if fused[1] == "qkv":
                parts = self._query_key_value(shape[0])
            elif self.is_gated and shape[0] % 2 == 0:
                parts = {"gate": [range(shape[0] // 2)], "up": [range(shape[0] // 2, shape[0])]}
        return [
            Matrix(f"{name}/{part}", (sum(map(len, rows)), *shape[1:]), tuple(rows))
            for part, rows in parts.items()
        ] or [Matrix(name, shape)]

    def _query_key_value(self, rows: int) -> dict[str, list[range]]:
        """Each GQA group has its query heads, then its key head, then its value head."""
        head = self.head_size
        queries = head * self.heads // self.query_groups
        if rows != (queries + 2 * head) * self.query_groups:
            return {}
        keys = range(queries, rows, queries + 2 * head)
        return {
            "query": [range(key - queries, key) for key in keys],
            "key": [range(key, key + head) for key in keys],
            "value": [range(key + head, key + 2 * head) for key in keys],
        }


def is_hidden_matrix(name: str, shape: tuple[int, ...], vocab_size: int) -> bool:
    """A matrix that is neither an embedding nor the output layer."""
    if len(shape) != 2:
        return False
    if name.startswith("decoder.layers."):
        return True
    return not _TABLE_OR_HEAD.search(name) and shape[0] != vocab_size
