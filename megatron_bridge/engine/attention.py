"""Core attention on torch's fused kernels, over whole rows or within each document of a row."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn

from megatron_bridge.engine.context_parallel import join_slices, stretches
from megatron_bridge.engine.fused.remaking import mark

# SDPA pads a head to this for the flash kernel, and `varlen_attn` does not.
_FLASH_HEAD_MULTIPLE = 8


class Sight(NamedTuple):
    """A run of queries, and the positions in their row that they may attend to."""

    row: int
    queries: int
    keys: range


class FusedAttention(torch.nn.Module):
    """In place of Megatron's local core attention, which holds every score in memory."""

    def __init__(
        self,
        config: TransformerConfig,
        attn_mask_type: AttnMaskType,
        pg_collection: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.dropout: float = config.attention_dropout
        self.causal = attn_mask_type == AttnMaskType.causal
        self._context_group = pg_collection.cp if config.context_parallel_size > 1 else None
        # Tensor-parallel ranks hold different heads, which must not share one dropout mask.
        # Under sequence parallelism, all of a layer has a stream of its own already.
        self._needs_own_stream = not config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, document_lengths: Tensor | None, **_: Any
    ) -> Tensor:
        """From `[sequence, batch, heads, head size]` to `[sequence, batch, features]`.

        `document_lengths` arrives as Megatron's `attention_mask`, which recomputation keeps.
        """
        if self._context_group is not None:
            key, value = join_slices(torch.stack([key, value]), self._context_group, axis=1)
        sharing = query.size(2) // key.size(2)
        if sharing > 1 and query.is_cuda and query.dtype == torch.float32:
            # CUDA's only fused kernel for fp32 does not take grouped queries.
            key, value = (tensor.repeat_interleave(sharing, dim=2) for tensor in (key, value))
        dropout = self.dropout if self.training else 0.0
        forks = dropout and self._needs_own_stream
        with tensor_parallel.get_cuda_rng_tracker().fork() if forks else nullcontext():
            if document_lengths is None and self._context_group is None:
                return _merge_heads(_attend(query, key, value, self.causal, dropout))
            context: Tensor = self._by_documents(query, key, value, document_lengths, dropout)
            return context.flatten(2)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_documents(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, dropout: float
    ) -> Tensor:
        """Not compiled, since every microbatch has other lengths."""
        length, rows = key.shape[:2]
        documents = [[length]] * rows if lengths is None else lengths.tolist()
        queries, keys, values = (t.transpose(0, 1).flatten(0, 1) for t in (query, key, value))
        if self._context_group is None:
            query_counts = key_counts = [size for row in documents for size in row if size]
        else:
            sights = list(
                find_sights(documents, stretches(length, self._context_group), self.causal)
            )
            query_counts, key_counts = [s.queries for s in sights], [len(s.keys) for s in sights]
            seen = [torch.arange(s.keys.start, s.keys.stop) + s.row * length for s in sights]
            places = _to_device(torch.cat(seen), key.device)
            keys, values = keys.index_select(0, places), values.index_select(0, places)
        if not dropout and _suits_flash(query, key, value):  # `varlen_attn` has no dropout
            context = _all_at_once(queries, keys, values, query_counts, key_counts, self.causal)
        else:
            # One split, not slices: the backward pass of each slice would fill a whole tensor.
            pieces = zip(
                queries[:, None].split(query_counts),
                keys[:, None].split(key_counts),
                values[:, None].split(key_counts),
                strict=True,
            )
            context = torch.cat([_attend(*each, self.causal, dropout) for each in pieces])
        return context.view(query.transpose(0, 1).shape).transpose(0, 1)


def find_sights(
    documents: Sequence[Sequence[int]], mine: Sequence[range], causal: bool
) -> Iterator[Sight]:
    """For the queries at the positions `mine` of each row, in order."""
    for (row, lengths), stretch in itertools.product(enumerate(documents), mine):
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            first, last = max(start, stretch.start), min(stop, stretch.stop)
            if first < last:
                yield Sight(row, last - first, range(start, last if causal else stop))


def _attend(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float) -> Tensor:
    """Where there are fewer queries than keys, a causal mask takes them for the last ones."""
    is_square = len(query) == len(key)
    mask = causal_lower_right(len(query), len(key)) if causal and not is_square else None
    query, key, value = map(_heads_first, (query, key, value))
    context = F.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout_p=dropout,
        is_causal=causal and is_square,
        enable_gqa=query.size(1) != key.size(1),
    )
    return context.permute(2, 0, 1, 3)


def _merge_heads(context: Tensor) -> Tensor:
    """A copy, of what attention keeps for its own backward pass."""
    merge = functools.partial(torch.flatten, start_dim=2)
    return merge(context) if torch.compiler.is_compiling() else mark(merge(context), merge, context)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """torch knows the dtypes, the GPUs and the largest head that its kernel takes."""
    if not query.is_cuda or query.size(3) % _FLASH_HEAD_MULTIPLE:
        return False
    query, key, value = map(_heads_first, (query, key, value))
    is_grouped = query.size(1) != key.size(1)
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, is_grouped)
    return torch.backends.cuda.can_use_flash_attention(call)


def _to_device(numbers: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the GPU's queue."""
    return numbers.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else numbers


def _all_at_once(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_counts: list[int],
    key_counts: list[int],
    causal: bool,
) -> Tensor:
    """One flash call on `[tokens, heads, head size]`. Its causal mask, too, aligns the ends."""
    bounds = [[0, *itertools.accumulate(counts)] for counts in (query_counts, key_counts)]
    on_device = _to_device(torch.tensor(bounds, dtype=torch.int32), query.device)
    context = varlen_attn(
        query,
        key,
        value,
        cu_seq_q=on_device[0],
        cu_seq_k=on_device[1],
        max_q=max(query_counts),
        max_k=max(key_counts),
        window_size=(-1, 0) if causal else (-1, -1),
        enable_gqa=query.size(1) != key.size(1),
    )
    return cast(Tensor, context)
