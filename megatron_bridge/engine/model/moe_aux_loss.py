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
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.core.run import TrainingPass
from megatron_bridge.engine.model.expert_biases import ExpertBiases
from megatron_bridge.engine.model.model import Model


class MoEAuxLoss:
    """For each layer, `experts * sum(fraction of tokens * mean probability)`: 1 when balanced."""

    def __init__(self, model: Model, moe: MoEConfig) -> None:
        self._model, self._moe = model, moe
        self._masks: WeakKeyDictionary[TrainingPass, tuple[Tensor, Tensor]] = WeakKeyDictionary()
        self._counted: WeakKeyDictionary[TrainingPass, set[int]] = WeakKeyDictionary()

    def attach_to_routers(self) -> None:
        # Megatron's schedule writes to this global, which an earlier run left on its own device.
        MoEAuxLossAutoScaler.main_loss_backward_scale = None
        routers = [module for _, module in self._model.modules() if isinstance(module, TopKRouter)]
        for router in routers:
            router.routing = functools.partial(self._route, id(router), router.routing)
        if self._moe.router_enable_expert_bias:
            rate, group = self._moe.router_bias_update_rate, self._model.groups.tp_dp_cp
            self._model.expert_biases = ExpertBiases(routers, rate, group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(
        self,
        router: int,
        routing: Callable[..., tuple[Tensor, Tensor]],
        logits: Tensor,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        weights, chosen = routing(logits, **options)
        if training := self._model.training_pass:
            real = chosen.view(logits.shape) & self._mask(training)[0]
            if router not in (counted := self._counted.setdefault(training, set())):
                counted.add(router)  # a recomputation does not count again
                self._model.expert_biases.count(router, real)
            loss = self._local_loss(training, logits, real)
            weights = training.add_loss(
                "moe/balancing_loss", weights, loss, self._moe.aux_loss_coeff
            )
        return weights, chosen

    def _mask(self, training: TrainingPass) -> tuple[Tensor, Tensor]:
        """Which of this rank's tokens are not padding, and each row's number of trained tokens."""
        if training not in self._masks:  # the same for all layers
            mask = training.batch.loss_mask
            before_padding = (mask != 0).flip(1).cumsum(1).flip(1) > 0
            self._masks[training] = training.local_tokens(before_padding)[..., None], mask.sum(1)
        return self._masks[training]

    def _local_loss(self, training: TrainingPass, logits: Tensor, chosen: Tensor) -> Tensor:
        """This rank's part of the sum over the rows, each weighted by its trained tokens."""
        is_real, trained = self._mask(training)
        if self._moe.router_score_function == "sigmoid":
            logits = F.logsigmoid(logits.float())  # whose softmax is the normalised scores
        probabilities = (logits.float().softmax(-1) * is_real).sum(0)
        choices = chosen.sum(0, dtype=torch.float32)
        if self._moe.router_load_balancing_type == "aux_loss":
            probabilities, choices, trained = probabilities.sum(0), choices.sum(0), trained.sum()
        choices = training.sum_over_ranks(choices)
        tokens = (choices.sum(-1) / self._moe.router_topk).clamp(min=1)
        scale = self._moe.num_experts / (self._moe.router_topk * tokens.square())
        return ((probabilities * choices).sum(-1) * scale * trained).sum()
