"""Fills in the keys of `model` that a recipe leaves to its family or its pretrained model."""

from collections.abc import Mapping
from typing import Any

SECTIONS = ("moe", "multi_latent_attention")
_PER_LAYER = ("window_attn_skip_freq", "no_rope_freq", "moe.layer_freq")
_NEEDS = {
    "window_attn_skip_freq": "sliding_window",
    "window_rotary_base": "sliding_window",
    "qk_layernorm_across_heads": "qk_layernorm",
}


def dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `SECTIONS` become `section.key`. An empty section stays as it is."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if key in SECTIONS and isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    return flat


def nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in keys.items():
        section, dot, inner = str(key).partition(".")
        if dot and section in SECTIONS:
            values[section] = {**(values.get(section) or {}), inner: value}
        elif value != {} or key not in values:
            values[key] = value
    return values


def inherit(inherited: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """`written` over the dotted `inherited` keys, less those that `written` makes pointless."""
    own = dotted(written)
    replaced = tuple(f"{key}." for key in SECTIONS if own.get(key, {}) != {})
    keys = {key: value for key, value in inherited.items() if not key.startswith(replaced)} | own
    is_new_window = keys.get("sliding_window") != inherited.get("sliding_window")
    if (
        is_new_window
        and "window_attn_skip_freq" not in own
        and keys.get("window_attn_skip_freq") == 1
    ):
        del keys["window_attn_skip_freq"]  # or no layer would have the recipe's window
    for key, needed in _NEEDS.items():
        if key not in own and not keys.get(needed):
            keys.pop(key, None)
    if isinstance(layers := keys.get("num_layers"), int):
        for key in _PER_LAYER:
            if key not in own and isinstance(marks := keys.get(key), list) and marks:
                keys[key] = resized(marks, layers)
    return nested(keys)


def resized(marks: list[int], layers: int) -> list[int]:
    """Cut to a number of layers, or continued like the last one."""
    return marks[:layers] + marks[-1:] * min(layers - len(marks), 1 << 16)
