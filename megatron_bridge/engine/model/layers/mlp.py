"""The dense SwiGLU MLP and the MoE shared expert, with SwiGLU in one kernel."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from megatron_bridge.engine.kernels import compiled, eager


class GatedMLP(MLP):  # type: ignore[misc]
    def __init__(self, config: TransformerConfig, submodules: MLPSubmodules, **_: Any) -> None:
        """The ignored arguments differ between Megatron's versions, and only repeat defaults."""
        super().__init__(config, submodules, ffn_hidden_size=config.ffn_hidden_size)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        return _through_swiglu(self, hidden_states)


class SharedExpert(SharedExpertMLP):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> Tensor:
        output = _through_swiglu(self, hidden_states)[0]
        if self.gate_weight is None:
            return output
        return output * torch.nn.functional.linear(hidden_states, self.gate_weight).sigmoid()


def _through_swiglu(mlp: MLP, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    gate_up, bias = mlp.linear_fc1(hidden)
    is_compiled = mlp.config.kernels.swiglu == "compiled" and not torch.compiler.is_compiling()
    swiglu = compiled.swiglu if is_compiled else eager.swiglu
    gated = swiglu(gate_up if bias is None else gate_up + bias)
    output: tuple[Tensor, Tensor | None] = mlp.linear_fc2(gated)
    return output
