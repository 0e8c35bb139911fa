"""Self-attention around its core: the projections with GQA, QK-norm and RoPE."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import build_module
from torch import Tensor

from megatron_bridge.engine.kernels import compiled, eager
from megatron_bridge.errors import InputError

SEES_ONLY_SLICES = (
    "With parallel.cp it would see only this rank's slices of a sequence. Put your class in "
    "model.layers, which gives it whole documents, or set parallel.cp=1."
)


def own_table(tables: Tensor | None, index: int | None) -> Tensor | None:
    """A layer's `eager.rotary_table`, from those of the model, which are concatenated."""
    if tables is None or index is None:
        return None
    return tables if len(tables) == 2 else tables[2 * index : 2 * index + 2]


class CoreCaller:
    """Calls a layer's `core_attention`, which a hook may have replaced since it was built."""

    def __init__(self, built: Any, config: TransformerConfig) -> None:
        is_selective = config.recompute_granularity == "selective"
        self._recomputes = is_selective and "core_attn" in config.recompute_modules
        self._calls = built.gathering_calls if config.context_parallel_size > 1 else None

    def __call__(self, core: Any, heads: Sequence[Tensor], document_lengths: Any) -> Any:
        if self._calls is None:
            return self._call(core, heads, document_lengths)
        return self._call_on_slices(core, heads, document_lengths)

    def _call(self, core: Any, heads: Sequence[Tensor], document_lengths: Any) -> Any:
        if self._recomputes and core.training:
            return tensor_parallel.checkpoint(core, False, *heads, document_lengths)
        return core(*heads, document_lengths)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call_on_slices(self, core: Any, heads: Sequence[Tensor], document_lengths: Any) -> Any:
        assert self._calls is not None
        before = self._calls[0]
        context = self._call(core, heads, document_lengths)
        if self._calls[0] == before:
            raise InputError(f"a patch has replaced core_attention. {SEES_ONLY_SLICES}")
        return context


class RotarySelfAttention(SelfAttention):  # type: ignore[misc]
    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        has_bias: bool,
        table: int | None,
        norms_across_heads: bool,
        **arguments: Any,
    ) -> None:
        """`table` says which of the model's RoPE tables this layer uses, if any."""
        if has_bias != config.add_bias_linear:  # Megatron has one setting for the MLP too
            config = copy.copy(config)
            config.add_bias_linear = has_bias
        super().__init__(config, submodules, **arguments)
        self._table, self._norms_across_heads = table, norms_across_heads
        self._call_core = CoreCaller(self.core_attention, config)
        if norms_across_heads:
            norm = functools.partial(build_module, config=config, eps=config.layernorm_epsilon)
            self.q_layernorm = norm(submodules.q_layernorm, hidden_size=self.query_projection_size)
            self.k_layernorm = norm(submodules.k_layernorm, hidden_size=self.kv_projection_size)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any,
        rotary_pos_emb: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`rotary_pos_emb` has `eager.rotary_table`s, where Megatron's class expects angles."""
        if (table := own_table(rotary_pos_emb, self._table)) is None:
            heads = self._heads(hidden_states)
        elif self.config.kernels.rotation == "compiled" and not torch.compiler.is_compiling():
            heads = self._compiled_heads(hidden_states, table)
        else:
            heads = self._eager_heads(hidden_states, table)
        context = self._call_core(self.core_attention, heads, attention_mask)
        output: tuple[Tensor, Tensor | None] = self.linear_proj(context)
        return output

    def _heads(self, hidden: Tensor) -> Any:
        """The query, the key and the value, after any QK-norm."""
        if not self._norms_across_heads:
            return self.get_query_key_value_tensors(hidden)
        mixed = self._by_group(hidden)
        query, key, value = mixed.split([mixed.size(3) - 2, 1, 1], 3)
        query, key = self._normed(self.q_layernorm, query), self._normed(self.k_layernorm, key)
        return query, key, value.squeeze(3)

    def _by_group(self, hidden: Tensor) -> Any:
        """`[sequence, batch, groups, heads, head size]`. A group ends in its key and its value."""
        mixed, _ = self.linear_qkv(hidden)
        shape = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        return mixed.unflatten(-1, shape)

    def _normed(self, norm: torch.nn.Module, heads: Tensor) -> Any:
        """Each rank keeps its own heads, so Megatron's all-reduce of the norm's gradient holds."""
        features, group = heads.flatten(2), self.pg_collection.tp
        if group.size() == 1:
            normed = norm(features)
        else:
            whole = all_gather_last_dim_from_tensor_parallel_region(features.contiguous(), group)
            normed = norm(whole).chunk(group.size(), -1)[group.rank()]
        return normed.unflatten(-1, (-1, heads.size(-1)))

    def _eager_heads(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self._heads(hidden)
        # As a view, the value would keep the unrotated queries and keys in memory.
        value = value.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3)
        return eager.rotate(query, table), eager.rotate(key, table), value

    def _compiled_heads(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.qk_layernorm:  # QK norm comes between the split and the rotation
            query, key, value = self._heads(hidden)
            return compiled.rotate(query, table), compiled.rotate(key, table), value.contiguous()
        return compiled.split_and_rotate(self._by_group(hidden), table)
