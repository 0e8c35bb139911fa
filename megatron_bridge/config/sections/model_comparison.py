"""Compares two `ModelConfig`s by what they compute, and not by how their keys are spelt."""

from collections.abc import Iterator
from typing import Any

from megatron_bridge.config.sections.inheritance import SECTIONS, dotted
from megatron_bridge.config.sections.moe import BALANCING_KEYS
from megatron_bridge.families import hf_config

# A recipe may set these whatever its pretrained model has.
_FREE = (
    *("pretrained", "pretrained_revision", "pretrained_config", "seq_length", "dropout", "layers"),
    *("init_method_std", "recompute_granularity", "recompute_modules"),
    *(f"moe.{key}" for key in (*BALANCING_KEYS, "router_load_balancing_type")),
)


def _computation(model: Any) -> dict[str, Any]:
    """What decides the model's outputs, by key. Other spellings of one model are equal."""
    keys, layers = model.explicit_by_layer(), range(model.num_layers)
    ropes = [model.rope_of(n) or (None, None) for n in layers]
    keys |= {
        "add_qkv_bias": model.add_qkv_bias or model.has_attention_bias,
        "sliding_window": {model.window_of(n) for n in layers} - {None},
        "rotary_base": [base for base, _ in ropes],
        "rope_scaling": [scaling and scaling.in_effect() for _, scaling in ropes],
        "softmax_scale": f"{model.attention_scale or model.head_size**-0.5:.12g}",
    }
    unused = [*_FREE, "family", "load_weights", "vocab_size", "max_position_embeddings"]
    unused.append("window_rotary_base")
    if not model.is_encoder:
        unused += ["token_dropout", "mask_token_id"]
    if model.moe_layers == model.num_layers:
        unused.append("ffn_hidden_size")
    if model.moe and model.moe.groups is None:
        unused += ["moe.router_num_groups", "moe.router_group_topk"]
    return {key: value for key, value in keys.items() if key not in unused}


def differences(model: Any, other: Any) -> list[str]:
    """The keys because of which the two would compute something else from the same weights."""
    ours, theirs = _computation(model), _computation(other)
    keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    # A section that only one of them has is named once, and not by each of its keys.
    lacking = [section for section in SECTIONS if (section in ours) != (section in theirs)]
    return [key for key in keys if key.partition(".")[0] not in lacking] + lacking


def contradictions(model: Any, original: Any) -> Iterator[str]:
    """The keys of a recipe that the weights of its pretrained model, `original`, do not fit."""
    advice = "or set load_weights=false to train from scratch."
    if model.moe is not None and original.moe is None:
        yield f"{model.pretrained} has no weights for experts. Remove moe, {advice}"
        return
    stated = hf_config.model_keys(model.pretrained_config)
    ours, theirs, given = (
        dotted(each) for each in (model.explicit(), original.explicit(), model.model_dump())
    )
    if model.family == hf_config.family_of(model.pretrained_config).name:
        ours["family"] = theirs["family"]
    if (model.vocab_size or 0) > (original.vocab_size or 0):
        ours["vocab_size"] = theirs["vocab_size"]  # the embedding grows
    for key in dict.fromkeys([*stated, *differences(model, original), "window_rotary_base"]):
        follows_others = stated.get(key) is None and given.get(key) is None and key in given
        mine = ours.get(key, "set")  # a section is there only as its dotted keys
        if mine != theirs.get(key, "set") and key not in _FREE and not follows_others:
            yield (
                f"{key} is {mine}, but {model.pretrained} has "
                f"{theirs.get(key)}. Remove {key}, {advice}"
            )
