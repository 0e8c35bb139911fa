"""The recipe's `model.moe` section: mixture-of-experts (MoE) layers."""

import re
from typing import Annotated, Literal, Self

from pydantic import model_validator

from megatron_bridge import limits
from megatron_bridge.config.sections.base import FFNWidth, NonNegative, Section
from megatron_bridge.config.units import PositiveCount, up_to

EXPERT = re.compile(r"\.mlp\.experts\.\d+\.")
"""Matches the name of any parameter of a routed expert."""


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
    layer_freq: PositiveCount = 1
    """Every n-th layer is an MoE layer, starting with the first. The others are dense."""
    router_load_balancing_type: Literal["seq_aux_loss", "aux_loss"] = "seq_aux_loss"
    """The load-balancing auxiliary loss. `seq_aux_loss` is computed per sequence. `aux_loss` is
    computed per microbatch, so layouts agree only approximately."""
    aux_loss_coeff: NonNegative = 0.01
    """The weight of each MoE layer's auxiliary loss. It may change on resume."""

    def has_experts(self, layer: int) -> bool:
        """Whether `layer`, counted from 0, is an MoE layer."""
        return layer % self.layer_freq == 0

    def parameter_shapes_from_dense(
        self, dense: dict[str, tuple[int, ...]], ffn_size: int
    ) -> dict[str, tuple[int, ...]]:
        """The MoE model's parameter shapes, given the shapes of the same model without experts."""
        widths = {f"experts.{n}": self.ffn_hidden_size or ffn_size for n in range(self.num_experts)}
        if self.shared_expert_intermediate_size:
            widths["shared_experts"] = self.shared_expert_intermediate_size
        shapes = {}
        for name, shape in dense.items():
            found = re.fullmatch(r"(decoder\.layers\.(\d+)\.mlp)\.(.*)", name)
            if found is None or not self.has_experts(int(found[2])):
                shapes[name] = shape
                continue
            mlp, _, part = found.groups()
            if part == "linear_fc2.weight":
                shapes[f"{mlp}.router.weight"] = self.num_experts, shape[0]
            for expert, width in widths.items():
                if part.startswith("linear_fc1"):
                    expert_shape = shape[0] // ffn_size * width, *shape[1:]
                else:
                    expert_shape = (shape[0], width) if len(shape) == 2 else shape
                shapes[f"{mlp}.{expert}.{part}"] = expert_shape
        return shapes

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.router_topk > self.num_experts:
            raise ValueError(
                f"router_topk ({self.router_topk}) is above num_experts ({self.num_experts}). "
                "Lower it."
            )
        return self
