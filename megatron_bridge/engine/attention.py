"""Core attention on torch's fused kernels, over whole rows or within each document of a row."""

import functools
import itertools
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# SDPA pads a head to this for the flash kernel, and `varlen_attn` does not.
_FLASH_HEAD_MULTIPLE = 8


class FusedAttention(torch.nn.Module):
    """In place of Megatron's local core attention, which holds every score in memory."""

    def __init__(self, config: TransformerConfig, attn_mask_type: AttnMaskType, **_: Any) -> None:
        super().__init__()
        self.dropout: float = config.attention_dropout
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, document_lengths: Tensor | None, **_: Any
    ) -> Tensor:
        """From `[sequence, batch, heads, head size]` to `[sequence, batch, features]`.

        `document_lengths` arrives as Megatron's `attention_mask`, which recomputation keeps.
        """
        sharing = query.size(2) // key.size(2)
        if sharing > 1 and query.is_cuda and query.dtype == torch.float32:
            # CUDA's only fused kernel for fp32 does not take grouped queries.
            key, value = (tensor.repeat_interleave(sharing, dim=2) for tensor in (key, value))
        dropout = self.dropout if self.training else 0.0
        # Tensor-parallel ranks hold different heads, which must not share one dropout mask.
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else nullcontext():
            if document_lengths is None:
                return _whole_rows(query, key, value, self.causal, dropout).flatten(2)
            lengths = [length for row in document_lengths.tolist() for length in row if length]
            return _within_documents(query, key, value, lengths, self.causal, dropout).flatten(2)


def _whole_rows(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float) -> Tensor:
    query, key, value = map(_heads_first, (query, key, value))
    context = F.scaled_dot_product_attention(
        query,
        key,
        value,
        dropout_p=dropout,
        is_causal=causal,
        enable_gqa=query.size(1) != key.size(1),
    )
    return context.permute(2, 0, 1, 3)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.permute(1, 2, 0, 3)


def _within_documents(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], causal: bool, dropout: float
) -> Tensor:
    """`lengths` goes through the rows in order."""
    end_to_end = [tensor.transpose(0, 1).flatten(0, 1) for tensor in (query, key, value)]
    if not dropout and _suits_flash(query, key, value, causal):  # `varlen_attn` has no dropout
        context = _all_at_once(end_to_end, lengths, causal)
    else:
        # One split, not slices: the backward pass of each slice would fill a whole tensor.
        documents = zip(*(tensor[:, None].split(lengths) for tensor in end_to_end), strict=True)
        attend = functools.partial(_whole_rows, causal=causal, dropout=dropout)
        context = torch.cat(list(itertools.starmap(attend, documents)))
    return context.view(query.transpose(0, 1).shape).transpose(0, 1)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """torch knows the dtypes, the GPUs and the largest head that its kernel takes."""
    if not query.is_cuda or query.size(3) % _FLASH_HEAD_MULTIPLE:
        return False
    query, key, value = map(_heads_first, (query, key, value))
    is_grouped = query.size(1) != key.size(1)
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, causal, is_grouped)
    return torch.backends.cuda.can_use_flash_attention(call)


def _all_at_once(end_to_end: list[Tensor], lengths: list[int], causal: bool) -> Tensor:
    """One flash call, on a query, key and value of `[tokens, heads, head size]`."""
    query, key, value = end_to_end
    # From pinned memory, the copy does not wait for the GPU's queue.
    bounds = torch.tensor(
        [0, *itertools.accumulate(lengths)], dtype=torch.int32, pin_memory=query.is_cuda
    ).to(query.device, non_blocking=True)
    context = varlen_attn(
        query,
        key,
        value,
        cu_seq_q=bounds,
        cu_seq_k=bounds,
        max_q=max(lengths),
        max_k=max(lengths),
        window_size=(-1, 0) if causal else (-1, -1),
        enable_gqa=query.size(1) != key.size(1),
    )
    return cast(Tensor, context)
