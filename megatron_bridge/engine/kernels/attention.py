"""The attention kernels: FlashAttention-2 and -3, cuDNN, Transformer Engine and torch's SDPA.

All take grouped-query attention (GQA). With fewer queries than keys, the causal mask is aligned
to the bottom right: the queries are the last positions.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn

from megatron_bridge.engine.kernels.blockwise import Scores, attend_in_blocks

_GENERAL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WHOLE_ROWS = {
    # Listed first, since torch's default priority does not always prefer cuDNN.
    "cudnn": [SDPBackend.CUDNN_ATTENTION, *_GENERAL],
    "flash2": _GENERAL,
    "sdpa": _GENERAL[1:],
}
"""The backends of torch's SDPA that each name allows on CUDA. A CPU has one fused kernel."""

# FlashAttention needs a head size that is a multiple of this. SDPA pads, the packed kernels do not.
_HEAD_MULTIPLE = 8
_HOPPER = 9
# Before torch 2.12, `varlen_attn` does GQA without being asked.
_TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


PLAIN = Scores()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    dropout: float,
    kernel: str,
    scores: Scores = PLAIN,
) -> Tensor:
    """Attention over whole rows, on tensors of `[sequence, batch, heads, head size]`."""
    is_square = len(query) == len(key)
    heads_per_group = query.size(2) // key.size(2)
    scores = scores.within(len(key))
    if heads_per_group > 1 and query.is_cuda and (kernel == "sdpa" or scores.window):
        # The memory-efficient kernel, the only fused one for fp32 or a mask, does not support GQA.
        key, value = (each.repeat_interleave(heads_per_group, dim=2) for each in (key, value))
    if scores.needs_blocks:
        heads = [each.permute(1, 2, 0, 3) for each in (query, key, value)]
        return attend_in_blocks(heads, causal, dropout, scores).permute(2, 0, 1, 3)
    mask = causal_lower_right(len(query), len(key)) if causal and not is_square else None
    query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
    with sdpa_kernel(WHOLE_ROWS[kernel], set_priority=True) if query.is_cuda else nullcontext():
        context = F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout_p=dropout,
            is_causal=causal and is_square,
            scale=scores.scale,
            enable_gqa=query.size(1) != key.size(1),
        )
    return context.permute(2, 0, 1, 3)


def attend_packed(
    heads: Sequence[Tensor],
    counts: tuple[list[int], list[int]],
    causal: bool,
    dropout: float,
    kernel: str,
    scores: Scores = PLAIN,
) -> Tensor:
    """Attention within packed documents. `heads` is query, key and value: `[tokens, heads, size]`.

    `counts` is the number of queries in each document, and the number of keys in each document.
    """
    query, key, value = heads
    if packs_in_one_call(kernel, dropout, scores):
        bounds = [[0, *itertools.accumulate(each)] for each in counts]
        starts = to_device(torch.tensor(bounds, dtype=torch.int32), query.device)
        return PACKED[kernel](query, key, value, *starts, *map(max, counts), causal, scores)
    # One split, not slices: the backward pass of each slice would fill a whole tensor.
    documents = zip(
        query[:, None].split(counts[0]),
        key[:, None].split(counts[1]),
        value[:, None].split(counts[1]),
        strict=True,
    )
    # Never cuDNN here, which would build a plan for every length.
    each_kernel = "sdpa" if kernel == "sdpa" else "flash2"
    return torch.cat([attend(*each, causal, dropout, each_kernel, scores) for each in documents])[
        :, 0
    ]


def packs_in_one_call(kernel: str, dropout: float, scores: Scores) -> bool:
    """The variable-length kernels run without dropout, and only FlashAttention-3 soft-caps."""
    return kernel != "sdpa" and not dropout and (kernel == "flash3" or not scores.softcap)


def _window(causal: bool, scores: Scores) -> tuple[int, int]:
    """The keys that a query sees on its left and on its right. -1 is all of them."""
    return scores.window - 1 if scores.window else -1, 0 if causal else -1


def to_device(numbers: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, so that the host does not wait for the GPU's queue."""
    return numbers.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else numbers


def _flash3(query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func  # type: ignore[import-not-found]

    *bounds, causal, scores = layout
    options: dict[str, Any] = {"deterministic": torch.are_deterministic_algorithms_enabled()}
    if scores != PLAIN:
        options |= {"softmax_scale": scores.scale, "softcap": scores.softcap or 0.0}
        options["window_size"] = _window(causal, scores)
    context: Tensor = flash_attn_varlen_func(query, key, value, *bounds, causal=causal, **options)
    return context


@functools.cache
def _te_attention_module(heads: int, groups: int, head_size: int, scale: float | None) -> Any:
    from transformer_engine.pytorch import DotProductAttention

    return DotProductAttention(
        heads, head_size, num_gqa_groups=groups, qkv_format="thd", softmax_scale=scale
    )


def _transformer_engine(query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Tensor:
    """Reaches cuDNN's variable-length kernel, which torch offers neither causal nor with GQA."""
    from transformer_engine.pytorch import autocast

    query_starts, key_starts, most_queries, most_keys, causal, scores = layout
    causal_mask = "padding_causal" if len(query) == len(key) else "padding_causal_bottom_right"
    with autocast(enabled=False):  # one module serves all layers, so it must keep no FP8 state
        context: Tensor = _te_attention_module(query.size(1), *key.shape[1:], scores.scale)(
            *(each.contiguous() for each in (query, key, value)),
            cu_seqlens_q=query_starts,
            cu_seqlens_kv=key_starts,
            max_seqlen_q=most_queries,
            max_seqlen_kv=most_keys,
            attn_mask_type=causal_mask if causal else "padding",
            window_size=_window(causal, scores),
        )
    return context.view(query.shape)


def _varlen(query: Tensor, key: Tensor, value: Tensor, *layout: Any) -> Tensor:
    """FlashAttention-2, or cuDNN where torch can use that."""
    *bounds, causal, scores = layout
    options: dict[str, Any] = {"window_size": _window(causal, scores), "scale": scores.scale}
    if _TAKES_GQA:
        options["enable_gqa"] = query.size(1) != key.size(1)
    context = varlen_attn(query, key, value, *bounds, **options)
    assert isinstance(context, Tensor)
    return context


PACKED: dict[str, Callable[..., Tensor]] = {
    "flash3": _flash3,
    "transformer_engine": _transformer_engine,
    "varlen": _varlen,
}
"""The variable-length kernels, fastest first. The fallback, "sdpa", makes a call per document."""


def available_kernels(query: Tensor, key: Tensor, causal: bool) -> tuple[list[str], list[str]]:
    """The kernels for whole rows and for packed rows, fastest first, that accept such tensors."""
    if not query.is_cuda:
        return ["sdpa"], ["sdpa"]
    query, key = (each.permute(1, 2, 0, 3) for each in (query, key))
    cuda = torch.backends.cuda
    generation = torch.cuda.get_device_capability(query.device)[0]
    call = cuda.SDPAParams(query, key, key, None, 0.0, causal, query.size(1) != key.size(1))
    # Before Hopper cuDNN is no faster. Its backward pass, which TE uses too, is not deterministic.
    deterministic = torch.are_deterministic_algorithms_enabled()
    wants_cudnn = generation >= _HOPPER and not deterministic
    has_flash = cuda.can_use_flash_attention(call)
    can_pack = has_flash and query.size(3) % _HEAD_MULTIPLE == 0
    # From torch 2.14 on, `varlen_attn` uses cuDNN here, whatever `deterministic` says.
    uses_cudnn = torch.__version__ >= "2.14.0a0" and not causal and query.size(1) == key.size(1)
    whole = {
        "cudnn": wants_cudnn and cuda.can_use_cudnn_attention(call),
        "flash2": has_flash,
        "sdpa": True,
    }
    packed = {
        "flash3": can_pack and generation == _HOPPER and find_spec("flash_attn_interface"),
        "transformer_engine": can_pack and wants_cudnn and find_spec("transformer_engine"),
        "varlen": can_pack and not (deterministic and uses_cudnn and generation >= _HOPPER),
        "sdpa": True,
    }
    return [name for name in whole if whole[name]], [name for name in packed if packed[name]]
