"""Megatron's transformer layer, with torch's fused attention and norms."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules


class FusedAttention(torch.nn.Module):
    """Core attention through SDPA. Megatron's local one holds every attention score in memory."""

    def __init__(self, config: TransformerConfig, attn_mask_type: AttnMaskType, **_: Any) -> None:
        super().__init__()
        self.dropout: float = config.attention_dropout
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        """From `[sequence, batch, heads, head size]` to `[sequence, batch, features]`."""
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        sharing = query.size(1) // key.size(1)
        if sharing > 1 and query.is_cuda and query.dtype == torch.float32:
            # CUDA's only fused kernel for fp32 does not take grouped queries.
            key, value = (tensor.repeat_interleave(sharing, dim=1) for tensor in (key, value))
        dropout = self.dropout if self.training else 0.0
        # Tensor-parallel ranks hold different heads, which must not share one dropout mask.
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else nullcontext():
            context = F.scaled_dot_product_attention(
                query,
                key,
                value,
                dropout_p=dropout,
                is_causal=self.causal,
                enable_gqa=query.size(1) != key.size(1),
            )
        return context.permute(2, 0, 1, 3).flatten(2)


class Norm:
    """Builds torch's own norm. Megatron takes a class here, not a function."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> Any:
        kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
        return kind(hidden_size, eps)


def block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    """The layers of one chunk of the model."""
    layer = get_gpt_layer_local_spec(normalization=config.normalization)
    layer.submodules.self_attention.submodules.core_attention = FusedAttention
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    stages = config.pipeline_model_parallel_size * (
        config.virtual_pipeline_model_parallel_size or 1
    )
    return TransformerBlockSubmodules([layer] * (config.num_layers // stages), Norm)
