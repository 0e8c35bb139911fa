"""RMSNorm and LayerNorm, which can be fused with the residual addition before them."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_bridge.engine.kernels import compiled, eager
from megatron_bridge.engine.model.layers.module_hooks import has_hooks_on_inputs, wait_for_weights


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor, fused: Tensor | None = None) -> Tensor:
        """`fused` is the result, if `add_and_norm` has computed it already."""
        assert self.eps is not None
        return eager.rms_norm(x, self.weight, self.eps) if fused is None else fused


class ZeroCenteredRMSNorm(torch.nn.RMSNorm):
    """Its gain is 1 plus its weight, added in fp32: in bf16 the sum would lose the weight."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.eps is not None
        return eager.rms_norm(x.float(), self.weight.float() + 1, self.eps).to(x.dtype)


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor, fused: Tensor | None = None) -> Tensor:
        return super().forward(input) if fused is None else fused


class Norm:
    """Builds the config's norm. Megatron takes a class here, not a function."""

    def __new__(cls, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> Any:
        if config.layernorm_zero_centered_gamma and config.normalization == "RMSNorm":
            norm = ZeroCenteredRMSNorm(hidden_size, eps)
            norm.weight.detach().zero_()
            return norm
        return (RMSNorm if config.normalization == "RMSNorm" else LayerNorm)(hidden_size, eps)


def can_fuse(norm: torch.nn.Module) -> bool:
    """False if a patch has replaced the norm, or a hook needs the result to depend on its input."""
    is_ours = type(norm) in (RMSNorm, LayerNorm) and "forward" not in vars(norm)
    return is_ours and not has_hooks_on_inputs(norm)


def add_and_norm(norm: Any, residual: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sum and its norm. The module is still called, so that its hooks see both."""
    wait_for_weights(norm)
    bias = getattr(norm, "bias", None)
    total, normed = compiled.add_and_norm(residual, branch, norm.weight, bias, norm.eps)
    return total, norm(total, fused=normed)
