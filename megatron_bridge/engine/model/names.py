"""The names of modules and parameters in the whole model, which no layout changes."""

import re
from typing import Any

_LAYER = re.compile(r"decoder\.layers\.(\d+)")
_LOCAL_EXPERT = re.compile(r"\.experts\.local_experts\.(\d+)")


def global_name(chunk: Any, name: str, ep_rank: int) -> str:
    """Number the layers through the whole model and the experts through their layer, from 0."""
    if (layer := _LAYER.match(name)) is None:
        return name
    if expert := _LOCAL_EXPERT.search(name):
        first = ep_rank * chunk.config.num_moe_experts // chunk.config.expert_model_parallel_size
        name = f"{name[: expert.start()]}.experts.{first + int(expert[1])}{name[expert.end() :]}"
    return f"decoder.layers.{chunk.first_layer + int(layer[1])}{name[layer.end() :]}"


def model_order(name: str) -> tuple[int, int, str]:
    if layer := _LAYER.match(name):
        return 1, int(layer[1]), name
    return 0 if name.startswith("embedding") else 2, 0, name
