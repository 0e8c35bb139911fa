"""Fills in the keys of `model` that a recipe leaves to its family or its pretrained model."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_bridge.config.options import hub_id_or_path
from megatron_bridge.errors import InputError
from megatron_bridge.families import hf_config
from megatron_bridge.families.catalog import family_named

SECTIONS = ("moe", "multi_latent_attention")
_PER_LAYER = ("window_attn_skip_freq", "no_rope_freq", "moe.layer_freq")
_NEEDS = {
    "window_attn_skip_freq": "sliding_window",
    "window_rotary_base": "sliding_window",
    "qk_layernorm_across_heads": "qk_layernorm",
}
# From scratch, null turns these off. For other keys it means the pretrained model's value.
_NULLABLE = (
    *("rope_scaling", "sliding_window", "window_attn_skip_freq", "window_rotary_base"),
    *("no_rope_freq", "softmax_scale", "attn_logit_softcapping", "final_logit_softcapping"),
    *("moe", "multi_latent_attention"),
)


def read_pretrained(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected a Hugging Face id or a folder, not {written!r}")
    return hub_id_or_path(written)


def read_revision(written: object) -> str | None:
    if not isinstance(written, str | None):
        raise ValueError(f"pretrained_revision must be text. Put {written!r} in quotes.")
    return written


def with_family_defaults(written: dict[str, Any], name: object) -> dict[str, Any]:
    defaults = {}
    with suppress(InputError):  # an unknown family is reported under its key
        defaults = dict(family_named(name).defaults) if isinstance(name, str) else {}
    defaults.pop("add_bias_linear", None)  # it stays null, and so follows a change of the family
    return inherit(defaults, written) | {"pretrained_config": None}


def with_pretrained_keys(written: dict[str, Any]) -> dict[str, Any]:
    revision = read_revision(written.get("pretrained_revision"))
    name, stored = read_pretrained(written["pretrained"]), written.get("pretrained_config")
    config, commit = hf_config.read_config(name, revision, stored)
    from_scratch = written.get("load_weights") is False
    if not from_scratch:
        config = hf_config.with_frequencies(config, name, commit)
    pretrained = hf_config.model_keys(config)
    inherited, nullable = {*pretrained, *nested(pretrained)}, _NULLABLE if from_scratch else ()
    own = {
        key: value
        for key, value in written.items()
        if value is not None or key in nullable or key not in inherited
    }
    if from_scratch and own.get("family", pretrained["family"]) != pretrained["family"]:
        pretrained.pop("add_bias_linear", None)  # it follows the other family
    values = inherit(pretrained, own)
    if values.get("seq_length") is None:
        stated = values.get("max_position_embeddings"), values.get("sliding_window")
        values["seq_length"] = hf_config.default_seq_length(*stated, hf_config.family_of(config))
    return values | {"pretrained_revision": commit, "pretrained_config": config}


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
