"""The loss that spreads tokens evenly over the experts of Megatron's mixture layers.

Megatron's router can add one itself, but counts padding, weighs it differently under tensor and
context parallelism, and keeps its value in a global.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.core.batch import Batch
from megatron_bridge.engine.distributed.context_parallel import my_slices


class _Rows(NamedTuple):
    is_real: Tensor
    """`[sequence, batch, 1]`, for this rank's positions: all up to a row's last counted token."""
    counted: Tensor
    """How many of each row's tokens the language-model loss counts. It is the row's weight."""


class MoEAuxLoss:
    """For each layer, `experts * sum(share of the choices * mean probability)`: 1 when even."""

    def __init__(self, chunks: Iterable[torch.nn.Module], moe: MoEConfig, groups: Any) -> None:
        self._moe, self._groups = moe, groups
        self._in_flight: dict[tuple[int, int], _Rows] = {}
        self._rows: _Rows | None = None
        self._losses: list[Tensor] | None = None
        MoEAuxLossAutoScaler.main_loss_backward_scale = None  # an earlier run's, on its device
        for router in (m for c in chunks for m in c.modules() if isinstance(m, TopKRouter)):
            router.routing = functools.partial(self._route, router.routing)

    def forward_start(self, batch: Batch, microbatch: int, chunk: int) -> None:
        mask, tp = batch.loss_mask * (batch.labels >= 0), self._groups.tp
        is_real = (mask != 0).flip(1).cumsum(1).flip(1) > 0
        is_real = my_slices(is_real, self._groups.cp).T.chunk(tp.size())[tp.rank()]
        self._rows = self._in_flight[microbatch, chunk] = _Rows(is_real[..., None], mask.sum(1))
        self._losses = []

    def forward_end(self) -> tuple[Tensor, Tensor] | None:
        """A value and a weight. The weighted mean over ranks and microbatches is the metric."""
        losses, rows, self._losses, self._rows = self._losses, self._rows, None, None
        if not losses or rows is None:
            return None
        weight = rows.counted.sum() * len(losses)
        return torch.stack(losses).sum() * self._groups.tp_cp.size() / weight, weight

    def backward_start(self, microbatch: int, chunk: int) -> None:
        """A recomputed layer routes again."""
        self._rows = self._in_flight.pop((microbatch, chunk))

    def backward_end(self) -> None:
        self._rows = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(
        self, routing: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        weights, chosen = routing(logits, **options)
        if self._rows is None:  # an evaluation
            return weights, chosen
        loss = self._my_share(logits, chosen.view(logits.shape), self._rows)
        if self._losses is not None:
            self._losses.append(loss.detach())
        if self._moe.aux_loss_coeff and loss.requires_grad:
            weights = MoEAuxLossAutoScaler.apply(weights, self._moe.aux_loss_coeff * loss)
        return weights, chosen

    def _my_share(self, logits: Tensor, chosen: Tensor, rows: _Rows) -> Tensor:
        """Of the sum over the rows, each times its weight."""
        probabilities = (logits.float().softmax(-1) * rows.is_real).sum(0)
        choices, counted = (chosen & rows.is_real).sum(0, dtype=torch.float32), rows.counted
        if self._moe.router_load_balancing_type == "aux_loss":
            probabilities, choices, counted = probabilities.sum(0), choices.sum(0), counted.sum()
        if self._groups.tp_cp.size() > 1:
            dist.all_reduce(choices, group=self._groups.tp_cp)
        tokens = (choices.sum(-1) / self._moe.router_topk).clamp(min=1)
        scale = self._moe.num_experts / (self._moe.router_topk * tokens.square())
        return ((probabilities * choices).sum(-1) * scale * counted).sum()
