"""RMSNorm, SwiGLU and rotary positions from torch's operators, which need no compiler.

Under `torch.compile` each gives its plain formula instead, which the compiler fuses better.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_bridge.engine.kernels import recompute


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """On CUDA torch has a fused kernel of its own."""
    if inputs.is_cuda or inputs.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.rms_norm(inputs, weight.shape, weight, eps)
    with torch.no_grad():
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scales = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
    return recompute.mark(_rms_norm(inputs, weight, scales), _scaled, inputs, weight, scales)


def swiglu(both: Tensor) -> Tensor:
    """`silu(gate) * values`, of the two halves of the last axis."""
    if torch.compiler.is_compiling():
        gate, values = both.chunk(2, -1)
        return F.silu(gate) * values
    return recompute.mark(_swiglu(both), _gated, both)


def weighted_swiglu(both: Tensor, weights: Tensor) -> Tensor:
    """`swiglu` times a weight a row."""
    return _weighted_swiglu(both, weights)


def rotary_table(position_ids: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    """For `rotate`, in all of a chunk's layers: `[2, sequence, batch, 1, head size]`."""
    angles = position_ids.T[:, :, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).to(dtype)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Turn each pair of features `i` and `i + size / 2` of `[sequence, batch, heads, size]`."""
    if torch.compiler.is_compiling():
        first, second = heads.chunk(2, -1)
        return heads * table[0] + torch.cat([second, first], -1) * table[1]
    return _rotate(heads, table)


def _scaled(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch.mul(inputs, scales).mul_(weight)


def _gated(both: Tensor) -> Tensor:
    gate, values = both.chunk(2, -1)
    return F.silu(gate).mul_(values)


def _gated_gradient(both: Tensor, gradient: Tensor) -> Tensor:
    of_both = torch.empty_like(both)
    (gate, values), (of_gate, of_values) = both.chunk(2, -1), of_both.chunk(2, -1)
    torch.ops.aten.silu.out(gate, out=of_values).mul_(gradient)
    torch.mul(gradient, values, out=of_gate)
    torch.ops.aten.silu_backward.grad_input(of_gate, gate, grad_input=of_gate)
    return of_both


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, scales)
        return _scaled(inputs, weight, scales)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm's fused kernel at a mean of zero, less its term for taking out the mean."""
        (inputs, weight, scales), gradient = ctx.saved_tensors, gradient.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        of_inputs, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        means = (gradient @ weight)[..., None].mul_(scales).div_(len(weight))
        return of_inputs.add_(means), of_weight, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gated(both)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _gated_gradient(ctx.saved_tensors[0], gradient)


class _WeightedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(both, weights)
        return _gated(both).mul_(weights[:, None])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        both, weights = ctx.saved_tensors
        of_both = _gated_gradient(both, gradient)
        # The gradient of the values, times the values, is the gated output times its gradient.
        parts = of_both.chunk(2, -1)[1] * both.chunk(2, -1)[1]
        return of_both.mul_(weights[:, None]), parts.sum(-1, dtype=weights.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        # Each head's tokens end up next to each other, which is how attention reads them.
        turned = torch.empty_permuted(
            heads.shape, (1, 2, 0, 3), dtype=heads.dtype, device=heads.device
        )
        return _turn(heads, table, 1, turned)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _turn(gradient, ctx.saved_tensors[0], -1, gradient.new_empty(gradient.shape)), None


def _turn(heads: Tensor, table: Tensor, direction: int, out: Tensor) -> Tensor:
    torch.mul(heads, table[0], out=out)
    halves = zip(out.chunk(2, -1), heads.chunk(2, -1)[::-1], table[1].chunk(2, -1), strict=True)
    for half, partner, sin in halves:
        half.addcmul_(partner, sin, value=direction)
    return out


_rms_norm: Callable[[Tensor, Tensor, Tensor], Tensor] = _RmsNorm.apply
_swiglu: Callable[[Tensor], Tensor] = _SwiGlu.apply
_weighted_swiglu: Callable[[Tensor, Tensor], Tensor] = _WeightedSwiGlu.apply
_rotate: Callable[[Tensor, Tensor], Tensor] = _Rotate.apply
