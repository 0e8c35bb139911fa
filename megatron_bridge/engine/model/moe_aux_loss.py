"""The auxiliary load-balancing loss of MoE layers (Switch Transformer; Fedus et al., 2021).

Megatron's router can add one itself, but it counts padding, weighs the loss differently under
tensor and context parallelism, and keeps its value in a global. This one needs only the public
`TrainingPass`, as the loss of a user's own layer does.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.core.run import TrainingPass
from megatron_bridge.engine.model.model import Model


class MoEAuxLoss:
    """For each layer, `experts * sum(fraction of tokens * mean probability)`: 1 when balanced."""

    def __init__(self, model: Model, moe: MoEConfig) -> None:
        self._model, self._moe = model, moe
        self._masks: WeakKeyDictionary[TrainingPass, tuple[Tensor, Tensor]] = WeakKeyDictionary()

    def attach_to_routers(self) -> None:
        # Megatron's schedule writes to this global, which an earlier run left on its own device.
        MoEAuxLossAutoScaler.main_loss_backward_scale = None
        for _, module in self._model.modules():
            if isinstance(module, TopKRouter):
                module.routing = functools.partial(self._route, module.routing)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(
        self, routing: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        weights, chosen = routing(logits, **options)
        if training := self._model.training_pass:
            loss = self._local_loss(training, logits, chosen.view(logits.shape))
            weights = training.add_loss(
                "moe/balancing_loss", weights, loss, self._moe.aux_loss_coeff
            )
        return weights, chosen

    def _local_loss(self, training: TrainingPass, logits: Tensor, chosen: Tensor) -> Tensor:
        """This rank's part of the sum over the rows, each weighted by its trained tokens."""
        if training not in self._masks:  # the same for all layers
            mask = training.batch.loss_mask
            before_padding = (mask != 0).flip(1).cumsum(1).flip(1) > 0
            self._masks[training] = training.local_tokens(before_padding)[..., None], mask.sum(1)
        is_real, trained = self._masks[training]
        probabilities = (logits.float().softmax(-1) * is_real).sum(0)
        choices = (chosen & is_real).sum(0, dtype=torch.float32)
        if self._moe.router_load_balancing_type == "aux_loss":
            probabilities, choices, trained = probabilities.sum(0), choices.sum(0), trained.sum()
        choices = training.sum_over_ranks(choices)
        tokens = (choices.sum(-1) / self._moe.router_topk).clamp(min=1)
        scale = self._moe.num_experts / (self._moe.router_topk * tokens.square())
        return ((probabilities * choices).sum(-1) * scale * trained).sum()
