"""Megatron's transformer layer, with torch's fused attention, and its norms or TE's."""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_bridge.engine.attention import FusedAttention
from megatron_bridge.engine.low_precision import transformer_engine


class Norm:
    """Builds torch's own norm. Megatron takes a class here, not a function."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> Any:
        kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
        return kind(hidden_size, eps)


def block_spec(
    config: TransformerConfig, has_experts: Iterable[bool], is_causal: bool
) -> TransformerBlockSubmodules:
    """The layers of one chunk of the model, of which `has_experts` tells one by one."""
    layers = [_layer_spec(config, each, is_causal) for each in has_experts]
    block = TransformerBlockSubmodules(layers, Norm)
    if config.transformer_impl == "transformer_engine":
        transformer_engine.replace_classes(block, transformer_engine.counterparts(Norm))
    return block


def _layer_spec(config: TransformerConfig, has_experts: bool, is_causal: bool) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if has_experts else None,
        normalization=config.normalization,
    )
    attention = layer.submodules.self_attention
    attention.params["attn_mask_type"] = AttnMaskType.causal if is_causal else AttnMaskType.no_mask
    attention.submodules.core_attention = FusedAttention
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = Norm
    return layer
