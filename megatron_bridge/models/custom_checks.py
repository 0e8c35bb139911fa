"""Refuses the settings of a custom model that nothing would apply."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import BaseMoELayer

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.layers.core_attention import FusedAttention
from megatron_bridge.engine.model.layers.norms import LayerNorm
from megatron_bridge.errors import RecipeError

# Fields of Megatron's config, in any supported version, that are refused unless they are off.
NOT_IN_OUR_LAYERS = (
    *("qk_clip", "log_max_attention_logit", "use_kitchen", "use_kitchen_attention"),
    *("use_te_activation_func", "experimental_attention_variant"),
)
NOT_IN_OUR_FORWARD = (
    *("multi_latent_attention", "use_mup", "enable_mhc_connections", "moe_num_hash_layers"),
    *("defer_embedding_wgrad_compute", "cross_entropy_mxfp8_grad", "quant_recipe"),
    *("fine_grained_activation_offloading", "moe_paged_stash"),
)
# The recipe's keys that reach a custom model only through these fields of `context.megatron`.
_THROUGH_THE_CONFIG = {
    "sliding_window": "window_size",
    "softmax_scale": "softmax_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "no_rope_freq": "no_rope_freq",
}


def check_settings_apply(
    chunks: Sequence[Any], settings: ModelConfig, given: TransformerConfig, world: World
) -> None:
    """A collective. `given` is the config that `context.megatron` had."""
    chunk = chunks[0]
    found = set(world.union(kind for each in chunks for kind in _kinds_in(each)))
    problems = list(_recipe_problems(chunk, settings, found))
    if chunk.is_megatron:
        problems += [
            f"model.family: {settings.family} sets {field}, {why}"
            for field, why in _config_problems(chunk, given, found)
        ]
    if problems := world.union(problems):
        raise RecipeError(*problems)


def _kinds_in(chunk: Any) -> Iterator[str]:
    for name, module in chunk.named_modules():
        if isinstance(module, FusedAttention):
            yield "our attention" if module.causal else "our bidirectional attention"
        elif isinstance(module, BaseMoELayer):
            yield "experts"
        elif isinstance(module, LayerNorm):
            yield "our LayerNorm"
        elif name.endswith(".q_layernorm") and not isinstance(module, IdentityOp):
            yield "QK-norm"
        elif name == "mtp":
            yield "MTP"


def _recipe_problems(chunk: Any, settings: Any, found: set[str]) -> Iterator[str]:
    config = chunk.config if chunk.is_megatron else None
    ignored = [
        key for key, field in _THROUGH_THE_CONFIG.items() if not getattr(config, field, None)
    ]
    if not chunk.is_megatron:
        ignored += ["base_family", "add_bias_linear"]
    if not any(kind.endswith("attention") for kind in found):
        ignored.append("attn_logit_softcapping")
    if not chunk.ends_in_hidden_states:
        ignored.append("final_logit_softcapping")
    hides_nothing = (settings.sliding_window or 0) >= settings.seq_length
    for key in dict.fromkeys(ignored):
        if getattr(settings, key) is not None and not (key == "sliding_window" and hides_nothing):
            yield (
                f"model.{key}: {settings.family} builds a model that does not apply it. Remove it, "
                "or build a GPTModel from context.megatron."
            )


def _config_problems(
    chunk: Any, given: TransformerConfig, found: set[str]
) -> Iterator[tuple[str, str]]:
    config = chunk.config

    def is_on(field: str) -> bool:
        return bool(getattr(config, field, None))

    if is_on("mtp_num_layers") or "MTP" in found:
        yield "mtp_num_layers", "but no multi-token prediction (MTP) loss is trained. Remove it."
    if chunk.ends_in_hidden_states:
        for field in filter(is_on, NOT_IN_OUR_FORWARD):
            yield field, "which the trainer's forward pass lacks. Remove it, or override forward."
    if not any(kind.endswith("attention") for kind in found):
        return
    unapplied = {
        "softmax_type": config.softmax_type != "vanilla",
        "window_size": is_on("window_size") and "our bidirectional attention" in found,
        "layernorm_zero_centered_gamma": (
            is_on("layernorm_zero_centered_gamma") and "our LayerNorm" in found
        ),
        "normalization": config.normalization not in ("LayerNorm", "RMSNorm"),
        "num_moe_experts": is_on("num_moe_experts") and "experts" not in found,
        "qk_layernorm": is_on("qk_layernorm") and "QK-norm" not in found,
        "qk_l2_norm": is_on("qk_l2_norm") and "QK-norm" not in found,
        "fp8": is_on("fp8") and not given.fp8,
        "fp4": is_on("fp4") and not given.fp4,
    } | {field: is_on(field) for field in NOT_IN_OUR_LAYERS}
    for field, is_unapplied in unapplied.items():
        if is_unapplied:
            yield (
                field,
                (
                    "which the layers of context.megatron do not apply. Remove it, set it in the "
                    "recipe if it is a key there, or give a transformer_layer_spec of your own."
                ),
            )
