"""Megatron's files, and its keys for our parameters.

Inside a tensor the two agree: on the order of queries, keys and values, and of gate and values.
"""

import re

CONFIG, METADATA, COMMON = "metadata.json", ".metadata", "common.pt"
LATEST = "latest_checkpointed_iteration.txt"
BACKEND = "torch_dist"
LAYERS = "decoder.layers."

# Transformer Engine fuses each norm into the next linear layer, and every spec stores it so.
_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def split_layer(name: str) -> tuple[int | None, str]:
    """A layer's number, and the name without it: Megatron stacks all layers under that."""
    if found := re.fullmatch(rf"{re.escape(LAYERS)}(\d+)\.(.+)", name):
        return int(found[1]), LAYERS + found[2]
    return None, name


def in_layer(number: int, stacked: str) -> str:
    return f"{LAYERS}{number}.{stacked.removeprefix(LAYERS)}"


def with_fused_norms(name: str) -> str:
    for ours, theirs in _NORMS.items():
        name = re.sub(rf"(?<=\.){re.escape(ours)}(?=(weight|bias)$)", theirs, name)
    return name


def with_separate_norms(key: str) -> str:
    for ours, theirs in _NORMS.items():
        key = key.replace(theirs, ours)
    return key
