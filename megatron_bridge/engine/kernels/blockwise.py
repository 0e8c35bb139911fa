"""Attention with a sliding window or soft-capping, a block of queries at a time.

A block gets only the keys that its window reaches, so the work grows with the window's size and
not with the square of the length. No kernel of torch's soft-caps, so that uses the formula, whose
scores are recomputed in the backward pass.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_SMALLEST_BLOCK = 128
_SOFT_CAPPED_BLOCK = 512


class Scores(NamedTuple):
    """How attention scores its keys, beyond the causal mask."""

    scale: float | None = None
    window: int | None = None
    """How many keys a query sees, its own included. Only for causal attention."""
    softcap: float | None = None

    def within(self, keys: int) -> "Scores":
        """Without a window that hides none of so many keys."""
        return self._replace(window=None) if self.window and self.window >= keys else self

    @property
    def needs_blocks(self) -> bool:
        return bool(self.window or self.softcap)


def attend_in_blocks(
    heads: Sequence[Tensor], causal: bool, dropout: float, scores: Scores
) -> Tensor:
    """On `[batch, heads, sequence, head size]`. The queries are the last positions of the keys."""
    query, key, value = heads
    # Half a window: smaller blocks would skip a little more, but save more copies of the keys.
    size = max(_SMALLEST_BLOCK, math.ceil(scores.window / 2)) if scores.window else math.inf
    size = int(min(size, _SOFT_CAPPED_BLOCK) if scores.softcap else size)
    # One split, not slices: the backward pass of each slice would fill a whole tensor.
    queries, keys, values = (_split_from_the_end(each, size) for each in (query, key, value))
    reach = math.ceil((scores.window - 1) / size) if scores.window else len(keys)
    masks = functools.cache(functools.partial(_visible, window=scores.window, device=key.device))
    attend: Callable[..., Tensor] = _soft_capped if scores.softcap else _masked
    if scores.softcap and torch.is_grad_enabled():
        attend = functools.partial(checkpoint, attend, use_reentrant=False)
    contexts = []
    for own, block in enumerate(queries, len(keys) - len(queries)):
        seen = slice(max(0, own - reach), own + 1) if causal else slice(None)
        mask = masks(block.size(2), sum(each.size(2) for each in keys[seen])) if causal else None
        contexts.append(attend(block, keys[seen], values[seen], mask, dropout, scores))
    return torch.cat(contexts, 2)


def _split_from_the_end(tensor: Tensor, size: int) -> list[Tensor]:
    whole, rest = divmod(tensor.size(2), size)
    return list(tensor.split([each for each in (rest, *[size] * whole) if each], 2))


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries - window + 1) if window else mask


def _masked(
    query: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
    mask: Tensor | None,
    dropout: float,
    scores: Scores,
) -> Tensor:
    key, value = torch.cat(keys, 2), torch.cat(values, 2)
    is_grouped = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, scale=scores.scale, enable_gqa=is_grouped
    )


def _soft_capped(
    query: Tensor,
    keys: list[Tensor],
    values: list[Tensor],
    mask: Tensor | None,
    dropout: float,
    scores: Scores,
) -> Tensor:
    assert scores.softcap
    key, value = (torch.cat(each, 2).unsqueeze(2) for each in (keys, values))
    scale = scores.scale or query.size(-1) ** -0.5
    products = query.unflatten(1, (key.size(1), -1)) @ key.mT
    exact = torch.promote_types(products.dtype, torch.float32)
    capped = (products.to(exact) * (scale / scores.softcap)).tanh() * scores.softcap
    weights = (capped if mask is None else capped.where(mask, -math.inf)).softmax(-1)
    context: Tensor = F.dropout(weights.to(value.dtype), dropout) @ value
    return context.flatten(1, 2)
