"""The recipe's `model.moe` section: mixture-of-experts (MoE) layers."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import model_validator

from megatron_bridge import limits
from megatron_bridge.config.sections.base import (
    FFNWidth,
    LayerPattern,
    NonNegative,
    Positive,
    Section,
)
from megatron_bridge.config.units import PositiveCount, up_to
from megatron_bridge.errors import refuse

EXPERT = re.compile(r"\.mlp\.experts\.\d+\.")
"""Matches the name of any parameter of a routed expert."""
BALANCING_KEYS = ("aux_loss_coeff", "router_bias_update_rate")
"""They steer the training, and are no part of the model."""


class MoEConfig(Section):
    """The keys are named as in Megatron-LM, without the prefix `moe_`."""

    num_experts: Annotated[PositiveCount, up_to(limits.EXPERTS)]
    """The number of routed experts in each MoE layer."""
    router_topk: PositiveCount = 2
    """Top-k routing: the experts per token, at most `num_experts`. No token is dropped."""
    ffn_hidden_size: FFNWidth | None = None
    """The FFN size of each expert. By default it is `model.ffn_hidden_size`."""
    shared_expert_intermediate_size: FFNWidth | None = None
    """Add a shared expert of this FFN size, which processes every token."""
    shared_expert_gate: bool = False
    """Multiply the shared expert's output by a learned sigmoid gate, as in Qwen2-MoE."""
    layer_freq: LayerPattern = 1
    """Every n-th layer is an MoE layer, starting with the first. The others are dense. Or a list,
    with a 1 for each MoE layer and a 0 for each dense one."""
    router_score_function: Literal["softmax", "sigmoid"] = "softmax"
    """How the router's logits become the experts' scores."""
    router_pre_softmax: bool | None = None
    """Weigh the chosen experts by their scores as they are. With false, a token's weights are
    normalised to add up to 1. By default it is true only for `router_topk: 1`."""
    router_topk_scaling_factor: Positive = 1.0
    """Multiplies the weights of the routed experts."""
    router_num_groups: PositiveCount | None = None
    """Group-limited routing: divide the experts into this many groups, each scored by the sum of
    its two best experts."""
    router_group_topk: PositiveCount | None = None
    """The number of groups that a token's experts are chosen from."""
    router_enable_expert_bias: bool = False
    """Auxiliary-loss-free balancing (Wang et al., 2024): a bias on each expert's score, for the
    choice alone. Each update raises it for experts with less than the mean load of the global
    batch, and lowers it for those with more."""
    router_bias_update_rate: NonNegative = 1e-3
    """How far an expert's bias moves in one update. It may change on resume."""
    router_load_balancing_type: Literal["seq_aux_loss", "aux_loss"] = "seq_aux_loss"
    """The load-balancing auxiliary loss. `seq_aux_loss` is computed per sequence. `aux_loss` is
    computed per microbatch, so layouts agree only approximately."""
    aux_loss_coeff: NonNegative = 0.01
    """The weight of each MoE layer's auxiliary loss. It may change on resume."""

    def has_experts(self, layer: int) -> bool:
        """Whether `layer`, counted from 0, is an MoE layer."""
        if isinstance(self.layer_freq, tuple):
            return bool(self.layer_freq[layer])
        return layer % self.layer_freq == 0

    @property
    def keeps_scores(self) -> bool:
        """`router_pre_softmax`, or its default: one normalised weight would have no gradient."""
        return self.router_topk == 1 if self.router_pre_softmax is None else self.router_pre_softmax

    @property
    def groups(self) -> tuple[int, int] | None:
        """The number of groups and how many are chosen, unless that is all of them."""
        count, chosen = self.router_num_groups, self.router_group_topk
        return (count, chosen) if count and chosen and chosen < count else None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        refuse(list(self._problems()))
        return self

    def _problems(self) -> Iterator[str]:
        experts, groups, chosen = self.num_experts, self.router_num_groups, self.router_group_topk
        if self.router_topk > experts:
            yield f"router_topk ({self.router_topk}) is above num_experts ({experts}). Lower it."
        elif groups is None or chosen is None:
            if groups or chosen:
                yield "router_num_groups and router_group_topk go together. Set both, or neither."
        elif experts % groups:
            yield f"router_num_groups ({groups}) must divide num_experts ({experts}). Change it."
        elif chosen > groups or chosen * experts // groups < self.router_topk:
            yield (
                f"router_group_topk ({chosen}) must be at most router_num_groups ({groups}), and "
                f"its groups must hold router_topk ({self.router_topk}) experts. Change it."
            )
        if self.shared_expert_gate and self.shared_expert_intermediate_size is None:
            yield "shared_expert_gate needs shared_expert_intermediate_size. Set that."
        usual_rate = type(self).model_fields["router_bias_update_rate"].default
        if self.router_bias_update_rate != usual_rate and not self.router_enable_expert_bias:
            yield "router_bias_update_rate needs router_enable_expert_bias=true. Set that."
