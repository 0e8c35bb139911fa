"""Auxiliary-loss-free load balancing of MoE layers (Wang et al., 2024)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class ExpertBiases:
    """Counts the tokens that each expert gets in a step, and moves the routers' biases by them."""

    def __init__(self, routers: Sequence[Any] = (), rate: float = 0.0, group: Any = None) -> None:
        """`group` has the ranks that see different tokens in these layers."""
        self._routers, self._rate, self._group = routers, rate, group
        self._weights = [router.weight for router in routers]  # FSDP swaps the attribute
        self._loads: dict[int, Tensor] = {}

    def start_step(self) -> None:
        if self._rate:
            self._loads = {
                id(router): torch.zeros_like(router.expert_bias, dtype=torch.int64)
                for router, weight in zip(self._routers, self._weights, strict=True)
                if weight.requires_grad  # a frozen router keeps its biases too
            }

    def count(self, router: int, chosen: Tensor) -> None:
        """`router` is an `id`. `chosen` is `[tokens, samples, experts]`, and false for padding."""
        if router in self._loads:
            self._loads[router] += chosen.sum((0, 1))

    def update(self) -> None:
        """A collective. The counts are whole numbers, so no layout changes their sum."""
        if not self._loads:
            return
        loads = torch.stack(list(self._loads.values()))
        if self._group.size() > 1:
            dist.all_reduce(loads, group=self._group)
        steps = self._rate * (loads.sum(1, keepdim=True) - loads * loads.size(1)).sign()
        moved = (router for router in self._routers if id(router) in self._loads)
        for router, step in zip(moved, steps, strict=True):
            router.expert_bias += step
