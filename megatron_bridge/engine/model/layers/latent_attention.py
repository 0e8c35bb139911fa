"""Multi-head latent attention (MLA; DeepSeek-AI, 2024), under the names of Megatron's module.

Megatron's own class needs a config class of its own, and computes its angles along the row,
whatever the position ids say.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor

from megatron_bridge.config.sections.attention import LatentAttentionConfig
from megatron_bridge.engine.kernels import eager
from megatron_bridge.engine.model.layers.attention import CoreCaller, own_table

# DeepSeek's code and transformers use this for the latent vectors, whatever the config says.
_LATENT_EPSILON = 1e-6


@dataclass
class LatentSubmodules:
    column: Any
    row: Any
    core_attention: Any
    q_layernorm: Any
    kv_layernorm: Any


class LatentAttention(torch.nn.Module):
    """Tensor parallelism splits the heads. The small down-projections are replicated."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: LatentSubmodules,
        layer_number: int,
        sizes: LatentAttentionConfig,
        table: int | None,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config, self._sizes, self._table, self._group = config, sizes, table, pg_collection.tp
        hidden, heads = config.hidden_size, config.num_attention_heads
        rotated = sizes.qk_pos_emb_head_dim
        shared = {"config": config, "init_method": config.init_method, "bias": False}
        shared |= {"skip_bias_add": True, "is_expert": False, "tp_group": self._group}

        def down(outputs: int) -> Any:
            return torch.nn.utils.skip_init(
                torch.nn.Linear, hidden, outputs, bias=False, dtype=config.params_dtype
            )

        def up(inputs: int, head_size: int) -> Any:
            outputs = heads * head_size
            return build_module(submodules.column, inputs, outputs, gather_output=False, **shared)

        def norm(spec: Any, size: int) -> Any:
            return build_module(spec, config=config, hidden_size=size, eps=_LATENT_EPSILON)

        if sizes.q_lora_rank is None:
            self.linear_q_proj = up(hidden, sizes.qk_head_dim + rotated)
        else:
            self.linear_q_down_proj = down(sizes.q_lora_rank)
            self.q_layernorm = norm(submodules.q_layernorm, sizes.q_lora_rank)
            self.linear_q_up_proj = up(sizes.q_lora_rank, sizes.qk_head_dim + rotated)
        self.linear_kv_down_proj = down(sizes.kv_lora_rank + rotated)
        self.kv_layernorm = norm(submodules.kv_layernorm, sizes.kv_lora_rank)
        self.linear_kv_up_proj = up(sizes.kv_lora_rank, sizes.qk_head_dim + sizes.v_head_dim)
        self.core_attention = build_module(
            submodules.core_attention,
            config=config,
            layer_number=layer_number,
            attn_mask_type=AttnMaskType.causal,
            pg_collection=pg_collection,
        )
        self.linear_proj = build_module(
            submodules.row, heads * sizes.v_head_dim, hidden, input_is_parallel=True, **shared
        )
        self._call_core = CoreCaller(self.core_attention, config)

    def forward(
        self, hidden_states: Tensor, attention_mask: Any, rotary_pos_emb: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        sizes, table = self._sizes, own_table(rotary_pos_emb, self._table)
        plain, rotated = sizes.qk_head_dim, sizes.qk_pos_emb_head_dim
        query, query_rope = self._queries(hidden_states).split([plain, rotated], -1)
        compressed = self.linear_kv_down_proj(hidden_states)
        latent, key_rope = compressed.split([sizes.kv_lora_rank, rotated], -1)
        expanded, _bias = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))
        key, value = expanded.unflatten(-1, (query.size(2), -1)).split(
            [plain, sizes.v_head_dim], -1
        )
        key_rope = self._rotate(self._for_own_heads(key_rope).unsqueeze(2), table)
        query = torch.cat([query, self._rotate(query_rope, table)], -1)
        key = torch.cat([key, key_rope.expand(-1, -1, key.size(2), -1)], -1)
        context = self._call_core(self.core_attention, (query, key, value), attention_mask)
        output: tuple[Tensor, Tensor | None] = self.linear_proj(context)
        return output

    def _queries(self, hidden: Tensor) -> Any:
        if self._sizes.q_lora_rank is None:
            queries, _ = self.linear_q_proj(hidden)
        else:
            queries, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))
        size = self._sizes.qk_head_dim + self._sizes.qk_pos_emb_head_dim
        return queries.unflatten(-1, (-1, size))

    def _for_own_heads(self, shared: Tensor) -> Any:
        """All the tokens of what every head uses. Its gradient is summed over the ranks."""
        if self.config.sequence_parallel:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            return gather(shared.contiguous(), group=self._group)
        return tensor_parallel.copy_to_tensor_model_parallel_region(shared, self._group)

    def _rotate(self, heads: Tensor, table: Tensor | None) -> Tensor:
        if table is None:
            return heads
        if self._sizes.rotary_interleaved:  # reordering queries and keys alike changes no score
            heads = torch.cat([heads[..., 0::2], heads[..., 1::2]], -1)
        return eager.rotate(heads, table)
