"""Checks that the keys of `model` fit each other and the family."""

from collections.abc import Iterator
from typing import Any

_FOR_DECODERS = ("window_attn_skip_freq", "final_logit_softcapping", "multi_latent_attention")
_FOR_ROPE = ("no_rope_freq", "window_rotary_base", "multi_latent_attention")


def model_problems(model: Any) -> Iterator[str]:
    """`model` is a `ModelConfig`, whose module imports this one."""
    yield from _head_problems(model)
    yield from _position_problems(model)
    yield from _recompute_problems(model)
    yield from _latent_problems(model)
    yield from _part_problems(model)


def _recompute_problems(model: Any) -> Iterator[str]:
    if model.recompute_modules is not None and model.recompute_granularity != "selective":
        yield "recompute_modules needs recompute_granularity=selective. Set that, or remove it."
    elif model.recompute_modules == ():
        yield "recompute_modules is empty. Name some, or remove recompute_granularity too."
    elif "layernorm" in (model.recompute_modules or ()) and model.norm_placement == "post":
        yield "recompute_modules: layernorm is for norms before the branches. Remove it."


def _head_problems(model: Any) -> Iterator[str]:
    heads = model.num_attention_heads
    if model.hidden_size % heads:
        yield (
            f"hidden_size ({model.hidden_size}) must be a multiple of "
            f"num_attention_heads ({heads}). Change one of them."
        )
    elif model.has_rope and not model.multi_latent_attention and model.head_size % 2:
        source = "kv_channels" if model.kv_channels else "hidden_size / num_attention_heads"
        yield (
            f"rotary positions need an even head size, but {source} is {model.head_size}. "
            f"Change {'it' if model.kv_channels else 'one of them'}."
        )
    if heads % model.query_groups:
        yield (
            f"num_attention_heads ({heads}) must be a multiple of "
            f"num_query_groups ({model.query_groups}). Change one of them."
        )
    if model.qk_layernorm_across_heads and not model.qk_layernorm:
        yield "qk_layernorm_across_heads needs qk_layernorm=true. Set that, or remove it."


def _position_problems(model: Any) -> Iterator[str]:
    length, table = model.seq_length, model.max_position_embeddings
    if not model.has_rope and model.is_built_in:
        if table is not None and length > table:
            yield (
                f"seq_length ({length}) is more than the model has learned positions for "
                f"(max_position_embeddings, {table}). Lower seq_length."
            )
        if model.rope_scaling is not None:
            yield f"the {model.family} family has no rotary positions. Remove rope_scaling."
    if not model.has_rope:
        for key in _given(model, _FOR_ROPE):
            yield f"the {model.traits.name} family has no rotary positions. Remove {key}."
    if model.rope_scaling and model.rope_scaling.rope_type == "yarn" and model.rotary_base <= 1:
        yield f"YaRN needs a rotary_base above 1, not {model.rotary_base:g}. Raise it."
    if model.sliding_window is None:
        for key in _given(model, ("window_attn_skip_freq", "window_rotary_base")):
            yield f"{key} needs sliding_window. Set that, or remove it."
    if model.is_encoder:
        for key in _given(model, _FOR_DECODERS):
            yield f"{key} is for causal models, and {model.family} is an encoder. Remove it."
        if length > (model.sliding_window or length):
            yield (
                f"an encoder has no window, so seq_length ({length}) must fit inside "
                f"sliding_window ({model.sliding_window}). Remove sliding_window."
            )


def _latent_problems(model: Any) -> Iterator[str]:
    if (latent := model.multi_latent_attention) is None:
        return
    if latent.qk_pos_emb_head_dim % 2:
        yield "multi_latent_attention.qk_pos_emb_head_dim must be even, for RoPE. Change it."
    asked = {
        "num_query_groups": model.query_groups != model.num_attention_heads,
        "kv_channels": model.kv_channels is not None,
        "qk_layernorm": model.qk_layernorm,
        "add_qkv_bias": model.add_qkv_bias,
        "add_bias_linear": model.has_attention_bias,
    }
    for key, is_set in asked.items():
        if is_set:
            off = "null" if key in ("num_query_groups", "kv_channels") else "false"
            yield f"{key} does not apply to multi_latent_attention. Set it to {off}."


def layer_patterns(model: Any) -> dict[str, Any]:
    """The keys that take a period or a list with a mark for each layer, and their values."""
    return {
        "window_attn_skip_freq": model.window_attn_skip_freq,
        "no_rope_freq": model.no_rope_freq,
        "moe.layer_freq": model.moe and model.moe.layer_freq,
    }


def per_layer_problems(model: Any) -> Iterator[str]:
    for key, marks in layer_patterns(model).items():
        if isinstance(marks, tuple) and len(marks) != model.num_layers:
            yield (
                f"{key} has {len(marks)} entries, and num_layers is {model.num_layers}. "
                "Give a 0 or 1 for each layer."
            )


def _part_problems(model: Any) -> Iterator[str]:
    parts = model.parts
    if model.moe is not None and model.moe_layers == 0:
        yield "moe.layer_freq gives no layer experts. Change it, or set moe to null."
    if "mlp" in parts and model.moe_layers == model.num_layers:
        yield "layers.mlp replaces dense MLPs, and every layer has experts. Change moe.layer_freq."
    if "attention" in parts and "core_attention" in parts:
        yield "layers.attention includes the core. Remove layers.core_attention."
    if "attention" in parts and model.multi_latent_attention:
        yield "layers.attention replaces multi_latent_attention. Set one of them to null."


def _given(model: Any, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if getattr(model, key) is not None]
