"""The recipe's `model.moe`: mixtures of experts in place of the layers' MLPs."""

import re
from typing import Literal, Self

from pydantic import model_validator

from megatron_bridge.config.sections.base import NonNegative, Section
from megatron_bridge.config.units import PositiveCount

EXPERT = re.compile(r"\.mlp\.experts\.\d+\.")
"""Found in the name of each of an expert's parameters."""


class MoEConfig(Section):
    """The keys are Megatron's, less their `moe_`."""

    num_experts: PositiveCount
    """The experts in each layer that has them."""
    router_topk: PositiveCount = 2
    """The experts that each token goes to, at most `num_experts`. No token is dropped."""
    ffn_hidden_size: PositiveCount | None = None
    """The width of each expert. Unset, it is the model's."""
    shared_expert_intermediate_size: PositiveCount | None = None
    """Adds an expert of this width, which every token uses."""
    layer_freq: PositiveCount = 1
    """Every so many layers have experts, starting with the first."""
    router_load_balancing_type: Literal["seq_aux_loss", "aux_loss"] = "seq_aux_loss"
    """`seq_aux_loss` balances each row. `aux_loss` balances each microbatch, so that layouts agree
    only approximately."""
    aux_loss_coeff: NonNegative = 0.01
    """The weight of each layer's balancing loss. A resume may change it."""

    def has_experts(self, layer: int) -> bool:
        """Counted from 0."""
        return layer % self.layer_freq == 0

    def parameter_shapes_from_dense(
        self, dense: dict[str, tuple[int, ...]], ffn_size: int
    ) -> dict[str, tuple[int, ...]]:
        """The shapes of a model's parameters, from those that it has without experts."""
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
                    own = shape[0] // ffn_size * width, *shape[1:]
                else:
                    own = (shape[0], width)[: len(shape)]
                shapes[f"{mlp}.{expert}.{part}"] = own
        return shapes

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.router_topk > self.num_experts:
            raise ValueError(
                f"router_topk ({self.router_topk}) is above num_experts ({self.num_experts}). "
                "Lower it."
            )
        return self
