"""MoE routing with sigmoid scores, groups of experts, or biases that balance the load."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_bridge.config.sections.moe import MoEConfig


class GeneralRouter(TopKRouter):  # type: ignore[misc]
    """Routes as DeepSeek-V3's code does.

    Megatron scores a group by another number of experts, always normalises sigmoid scores, and
    moves its biases by counts that include padding, even if the update is skipped.
    """

    def __init__(self, *, moe: MoEConfig, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._moe = moe
        if moe.router_enable_expert_bias:
            del self.expert_bias
            self.register_buffer("expert_bias", torch.zeros(moe.num_experts))

    @staticmethod
    def is_needed_for(moe: MoEConfig) -> bool:
        is_plain = moe.router_score_function == "softmax" and moe.router_topk_scaling_factor == 1
        is_constant = moe.router_topk == 1 and not moe.keeps_scores
        return not is_plain or is_constant or bool(moe.groups) or moe.router_enable_expert_bias

    def routing(self, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Each token's weight for each expert, and whether it chose that expert."""
        moe, logits = self._moe, logits.view(-1, self._moe.num_experts)
        scores = logits.sigmoid() if moe.router_score_function == "sigmoid" else logits.softmax(-1)
        chosen = self._choose(scores.detach())
        weights = scores * chosen
        if not moe.keeps_scores:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * moe.router_topk_scaling_factor, chosen

    def _choose(self, scores: Tensor) -> Tensor:
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if self._moe.groups is not None:
            count, chosen = self._moe.groups
            grouped = scores.view(len(scores), count, -1)
            merits = grouped.topk(min(2, grouped.size(-1))).values.sum(-1)
            scores = grouped.where(_largest(merits, chosen)[..., None], -math.inf).flatten(1)
        return _largest(scores, self._moe.router_topk)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The biases stay in fp32, since bf16 would lose their small steps."""
        bias = self._buffers.get("expert_bias")
        super()._apply(fn, recurse)
        if bias is not None:
            self._buffers["expert_bias"] = bias.to(self.weight.device)
        return self


def _largest(values: Tensor, count: int) -> Tensor:
    places = values.topk(count, sorted=False).indices
    return (places[..., None] == torch.arange(values.size(-1), device=values.device)).any(-2)
