"""RMSNorm, SwiGLU and rotary position embeddings (RoPE) from torch's operators, with no compiler.

Under `torch.compile` they use their plain formulas instead, which the compiler fuses better.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_bridge.engine.kernels import recompute


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Our kernel is for fp32 on the CPU. On CUDA, torch has a fused kernel of its own."""
    if inputs.is_cuda or inputs.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.rms_norm(inputs, weight.shape, weight, eps)
    with torch.no_grad():
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scales = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
    return recompute.mark(_rms_norm(inputs, weight, scales), _scaled, inputs, weight, scales)


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * values`, where gate and values are the two halves of the last axis."""
    if torch.compiler.is_compiling():
        gate, values = gate_up.chunk(2, -1)
        return F.silu(gate) * values
    return recompute.mark(with_backward(_gated, _gated_gradient, gate_up), _gated, gate_up)


def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """`swiglu` times a weight per row, for MoE experts."""
    return with_backward(_weighted, _weighted_gradients, gate_up, weights)


def rotary_table(
    position_ids: Tensor, frequencies: Tensor, dtype: torch.dtype, amplitude: float = 1.0
) -> Tensor:
    """The cosines and sines for `rotate`, shared by all layers: `[2, sequence, batch, 1, size]`."""
    angles = position_ids.T[:, :, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    if amplitude != 1:
        cos, sin = amplitude * cos, amplitude * sin
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).to(dtype)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Rotate each pair of features `i` and `i + size / 2` of `[sequence, batch, heads, size]`."""
    if torch.compiler.is_compiling():
        first, second = heads.chunk(2, -1)
        return heads * table[0] + torch.cat([second, first], -1) * table[1]
    return rotate_with(_rotated, heads, table)


def _scaled(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch.mul(inputs, scales).mul_(weight)


def _gated(gate_up: Tensor) -> Tensor:
    gate, values = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(values)


def _gated_gradient(gate_up: Tensor, gradient: Tensor) -> Tensor:
    grad_gate_up = torch.empty_like(gate_up)
    gate, values = gate_up.chunk(2, -1)
    grad_gate, grad_values = grad_gate_up.chunk(2, -1)
    torch.ops.aten.silu.out(gate, out=grad_values).mul_(gradient)
    torch.mul(gradient, values, out=grad_gate)
    torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    return grad_gate_up


def _weighted(gate_up: Tensor, weights: Tensor) -> Tensor:
    return _gated(gate_up).mul_(weights[:, None])


def _weighted_gradients(gate_up: Tensor, weights: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    grad_gate_up = _gated_gradient(gate_up, gradient)
    # The gradient of the values, times the values, is the gated output times its gradient.
    parts = grad_gate_up.chunk(2, -1)[1] * gate_up.chunk(2, -1)[1]
    return grad_gate_up.mul_(weights[:, None]), parts.sum(-1, dtype=weights.dtype)


def _rotated(heads: Tensor, table: Tensor, direction: int) -> Tensor:
    # Going forward, each head's tokens end up adjacent, which is how attention reads them.
    layout = (1, 2, 0, 3) if direction == 1 else (0, 1, 2, 3)
    out = torch.empty_permuted(heads.shape, layout, dtype=heads.dtype, device=heads.device)
    torch.mul(heads, table[0], out=out)
    halves = zip(out.chunk(2, -1), heads.chunk(2, -1)[::-1], table[1].chunk(2, -1), strict=True)
    for half, partner, sin in halves:
        half.addcmul_(partner, sin, value=direction)
    return out


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, scales)
        return _scaled(inputs, weight, scales)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Run LayerNorm's fused backward with a mean of zero, and cancel its term for the mean."""
        inputs, weight, scales = ctx.saved_tensors
        gradient = gradient.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        means = (gradient @ weight)[..., None].mul_(scales).div_(len(weight))
        return grad_inputs.add_(means), grad_weight, None


class _WithBackward(torch.autograd.Function):
    """Applies `forward(*inputs)`, whose gradients are `backward(*inputs, gradient)`."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Any, *inputs: Tensor) -> Tensor:
        ctx.find_gradients = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.find_gradients(*ctx.saved_tensors, gradient)
        return (None, None, found) if isinstance(found, Tensor) else (None, None, *found)


class _Rotate(torch.autograd.Function):
    """RoPE by `kernel(heads, table, direction)`. The backward pass rotates the other way."""

    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], heads: Tensor, table: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(table)
        return kernel(heads, table, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.kernel(gradient, ctx.saved_tensors[0], -1), None


_rms_norm: Callable[[Tensor, Tensor, Tensor], Tensor] = _RmsNorm.apply
with_backward: Callable[..., Tensor] = _WithBackward.apply
rotate_with: Callable[..., Tensor] = _Rotate.apply
