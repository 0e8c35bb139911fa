"""Self-attention that takes its rotary positions from a table."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from megatron_bridge.engine.kernels import compiled, eager


class RotarySelfAttention(SelfAttention):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any,
        rotary_pos_emb: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`rotary_pos_emb` is an `eager.rotary_table`, in place of angles."""
        if rotary_pos_emb is None:
            heads = self.get_query_key_value_tensors(hidden_states)
        elif self.config.kernels.rotation == "compiled" and not torch.compiler.is_compiling():
            heads = self._compiled_heads(hidden_states, rotary_pos_emb)
        else:
            heads = self._eager_heads(hidden_states, rotary_pos_emb)
        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        output: tuple[Tensor, Tensor | None] = self.linear_proj(attend(*heads, attention_mask))
        return output

    def _eager_heads(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.get_query_key_value_tensors(hidden)
        # As a view it would keep the unrotated queries and keys in memory.
        value = value.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3)
        return eager.rotate(query, table), eager.rotate(key, table), value

    def _compiled_heads(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.qk_layernorm:  # whose modules come between the split and the rotation
            query, key, value = self.get_query_key_value_tensors(hidden)
            return compiled.rotate(query, table), compiled.rotate(key, table), value.contiguous()
        mixed, _ = self.linear_qkv(hidden)
        shape = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        return compiled.split_and_rotate(mixed.unflatten(-1, shape), table)
