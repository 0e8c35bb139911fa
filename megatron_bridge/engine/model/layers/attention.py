"""Self-attention with RoPE and GQA, and core attention over whole rows or packed documents."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from megatron_bridge.engine.distributed.context_parallel import all_gather_slices, local_ranges
from megatron_bridge.engine.kernels import compiled, eager
from megatron_bridge.engine.kernels.attention import attend, attend_packed, to_device
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.recompute import mark


class RotarySelfAttention(SelfAttention):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any,
        rotary_pos_emb: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`rotary_pos_emb` is an `eager.rotary_table`, where Megatron's class expects angles."""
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
        # As a view, the value would keep the unrotated queries and keys in memory.
        value = value.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3)
        return eager.rotate(query, table), eager.rotate(key, table), value

    def _compiled_heads(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.qk_layernorm:  # QK norm comes between the split and the rotation
            query, key, value = self.get_query_key_value_tensors(hidden)
            return compiled.rotate(query, table), compiled.rotate(key, table), value.contiguous()
        mixed, _ = self.linear_qkv(hidden)
        shape = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        return compiled.split_and_rotate(mixed.unflatten(-1, shape), table)


class AttentionSegment(NamedTuple):
    """A number of consecutive queries, and the positions in their row that they may attend to."""

    row: int
    queries: int
    keys: range


class FusedAttention(torch.nn.Module):
    """Runs FlashAttention or another fused kernel. Megatron's local class stores every score."""

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        pg_collection: Any = None,
        kernels: Kernels | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.dropout: float = config.attention_dropout
        self._kernels = kernels or Kernels()
        self.causal = attn_mask_type == AttnMaskType.causal
        self._context_group = pg_collection.cp if config.context_parallel_size > 1 else None
        # Tensor-parallel ranks hold different heads, which must not share one dropout mask.
        # Under sequence parallelism, the whole layer already runs on the rank's own RNG stream.
        self._needs_own_stream = not config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, document_lengths: Tensor | None, **_: Any
    ) -> Tensor:
        """From `[sequence, batch, heads, head size]` to `[sequence, batch, features]`.

        `document_lengths` arrives as Megatron's `attention_mask`, which checkpointing saves.
        """
        if self._context_group is not None:
            key, value = all_gather_slices(torch.stack([key, value]), self._context_group, axis=1)
        dropout = self.dropout if self.training else 0.0
        forks = dropout and self._needs_own_stream
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            if document_lengths is None and self._context_group is None:
                kernel = self._kernels.attention
                return _merge_heads(attend(query, key, value, self.causal, dropout, kernel))
            context: Tensor = self._by_documents(query, key, value, document_lengths, dropout)
            return context

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_documents(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, dropout: float
    ) -> Tensor:
        """Not compiled, since the lengths vary. The result is contiguous, for compiled callers."""
        length, rows = key.shape[:2]
        documents = [[length]] * rows
        if lengths is not None:
            documents = [row[row > 0].tolist() for row in lengths.numpy()]
        if self._context_group is None and all(len(row) == 1 for row in documents):
            whole = attend(query, key, value, self.causal, dropout, self._kernels.attention)
            return whole.contiguous().flatten(2)
        queries, keys, values = (t.transpose(0, 1).flatten(0, 1) for t in (query, key, value))
        if self._context_group is None:
            query_counts = key_counts = [size for row in documents for size in row]
        else:
            mine = local_ranges(length, self._context_group)
            segments = list(attention_segments(documents, mine, self.causal))
            query_counts = [segment.queries for segment in segments]
            key_counts = [len(segment.keys) for segment in segments]
            seen = [torch.arange(s.keys.start, s.keys.stop) + s.row * length for s in segments]
            places = to_device(torch.cat(seen), key.device)
            keys, values = keys.index_select(0, places), values.index_select(0, places)
        counts, kernel = (query_counts, key_counts), self._kernels.packed_attention
        context = attend_packed((queries, keys, values), counts, self.causal, dropout, kernel)
        return context.view(rows, len(query), -1).transpose(0, 1).contiguous()


def attention_segments(
    documents: Sequence[Sequence[int]], mine: Sequence[range], causal: bool
) -> Iterator[AttentionSegment]:
    """Split the queries at the positions `mine` of each row by document, in order."""
    for (row, lengths), local in itertools.product(enumerate(documents), mine):
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            first, last = max(start, local.start), min(stop, local.stop)
            if first < last:
                yield AttentionSegment(row, last - first, range(start, last if causal else stop))


def _merge_heads(context: Tensor) -> Tensor:
    """The result copies a tensor that attention saves anyway, so it is marked for recomputation."""
    merge = functools.partial(torch.flatten, start_dim=2)
    return merge(context) if torch.compiler.is_compiling() else mark(merge(context), merge, context)
