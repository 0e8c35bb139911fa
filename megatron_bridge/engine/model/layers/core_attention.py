"""Core attention over whole rows or packed documents, with windows and context parallelism."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from megatron_bridge.engine.distributed.context_parallel import all_gather_slices, local_ranges
from megatron_bridge.engine.kernels.attention import (
    attend,
    attend_packed,
    packs_in_one_call,
    to_device,
)
from megatron_bridge.engine.kernels.blockwise import Scores
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.recompute import mark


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
        layer_number: int = 1,
        softmax_scale: float | None = None,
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
        window, skipped = config.window_size, config.window_attn_skip_freq
        has_window = is_layer_window_attention(window, skipped, layer_number) and window[0] >= 0
        self.scores = Scores(
            softmax_scale or config.softmax_scale,
            window[0] + 1 if has_window else None,
            getattr(config, "attn_logit_softcapping", None),
        )
        self.gathering_calls = [0]
        """Counts the calls that gather a sequence's slices, or split it into documents."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, document_lengths: Tensor | None, **_: Any
    ) -> Tensor:
        """From `[sequence, batch, heads, head size]` to `[sequence, batch, features]`.

        `document_lengths` arrives as Megatron's `attention_mask`, which checkpointing saves.
        """
        if (size := value.size(-1)) == query.size(-1):
            return self._attend(query, key, value, document_lengths, self.scores)
        # Fused kernels take one head size, and zeros change neither the scores nor the result.
        scores = self.scores._replace(scale=self.scores.scale or query.size(-1) ** -0.5)
        padded = max(size, query.size(-1))
        query, key, value = (F.pad(t, (0, padded - t.size(-1))) for t in (query, key, value))
        context = self._attend(query, key, value, document_lengths, scores)
        return torch.unflatten(context, -1, (-1, padded))[..., :size].flatten(2).contiguous()

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, scores: Scores
    ) -> Tensor:
        if self._context_group is not None:
            key, value = all_gather_slices(torch.stack([key, value]), self._context_group, axis=1)
        dropout, scores = self.dropout if self.training else 0.0, scores.within(len(key))
        forks = dropout and self._needs_own_stream
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            if lengths is None and self._context_group is None and not scores.needs_blocks:
                kernel = self._kernels.attention
                return _merge_heads(attend(query, key, value, self.causal, dropout, kernel, scores))
            context: Tensor = self._by_documents(query, key, value, lengths, dropout, scores)
            return context

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_documents(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        lengths: Tensor | None,
        dropout: float,
        scores: Scores,
    ) -> Tensor:
        """Not compiled, since the lengths vary. The result is contiguous, for compiled callers."""
        self.gathering_calls[0] += 1
        length, rows = key.shape[:2]
        documents = [[length]] * rows
        if lengths is not None:
            documents = [row[row > 0].tolist() for row in lengths.numpy()]
        kernel = self._kernels.packed_attention
        # A variable-length kernel skips what lies outside a window, and needs no mask for it.
        prefers_packed = scores.needs_blocks and packs_in_one_call(kernel, dropout, scores)
        is_whole = self._context_group is None and all(len(row) == 1 for row in documents)
        if is_whole and not prefers_packed:
            whole = attend(query, key, value, self.causal, dropout, self._kernels.attention, scores)
            return whole.contiguous().flatten(2)
        queries, keys, values = (t.transpose(0, 1).flatten(0, 1) for t in (query, key, value))
        if self._context_group is None:
            query_counts = key_counts = [size for row in documents for size in row]
        else:
            mine = local_ranges(length, self._context_group)
            segments = list(attention_segments(documents, mine, self.causal, scores.window))
            query_counts = [segment.queries for segment in segments]
            key_counts = [len(segment.keys) for segment in segments]
            seen = [torch.arange(s.keys.start, s.keys.stop) + s.row * length for s in segments]
            places = to_device(torch.cat(seen), key.device)
            keys, values = keys.index_select(0, places), values.index_select(0, places)
        heads, counts = (queries, keys, values), (query_counts, key_counts)
        context = attend_packed(heads, counts, self.causal, dropout, kernel, scores)
        return context.view(rows, len(query), -1).transpose(0, 1).contiguous()


def attention_segments(
    documents: Sequence[Sequence[int]],
    mine: Sequence[range],
    causal: bool,
    window: int | None = None,
) -> Iterator[AttentionSegment]:
    """Split the queries at the positions `mine` of each row by document, in order."""
    for (row, lengths), local in itertools.product(enumerate(documents), mine):
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            first, last = max(start, local.start), min(stop, local.stop)
            if first < last:
                keys = range(
                    max(start, first - window + 1) if window else start, last if causal else stop
                )
                yield AttentionSegment(row, last - first, keys)


def _merge_heads(context: Tensor) -> Tensor:
    """The result copies a tensor that attention saves anyway, so it is marked for recomputation."""
    merge = functools.partial(torch.flatten, start_dim=2)
    return merge(context) if torch.compiler.is_compiling() else mark(merge(context), merge, context)
