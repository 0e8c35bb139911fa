"""The GEMMs of a linear layer, and the embedding, with weight gradients added in place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.engine.kernels.gradient_buffers import (
    gradient_buffer,
    handle_of,
    weight_for_handle,
)
from megatron_bridge.engine.kernels.recompute import Recomputation, how_to_recompute

# torch sends fp32 GEMMs to MKL, which on AMD's processors runs at half of oneDNN's speed.
_IS_AMD = str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# Below this many multiplications, the call to oneDNN takes longer than the GEMM.
_SMALLEST_FOR_ONEDNN = 1 << 22
_BLOCK = 8192


def gemm(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, for matrices, outside autograd."""
    if _suits_onednn(left, right):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
        return result
    return F.linear(left, right, bias)


def add_weight_gradient(total: Tensor, grad_outputs: Tensor, inputs: Tensor) -> None:
    """`total += grad_outputs.T @ inputs`. `total` may be in fp32 even if the others are not."""
    if _suits_onednn(grad_outputs.T, inputs.T):
        # oneDNN cannot add in place, and a vocabulary-sized result would raise peak memory.
        for rows, part in zip(total.split(_BLOCK), grad_outputs.split(_BLOCK, 1), strict=True):
            rows.add_(weight_gradient(part.contiguous(), inputs))
    elif total.dtype == inputs.dtype:
        total.addmm_(grad_outputs.T, inputs)
    elif total.is_cuda:
        torch.addmm(total, grad_outputs.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.add_(grad_outputs.T @ inputs)


def weight_gradient(grad_outputs: Tensor, inputs: Tensor) -> Tensor:
    if _suits_onednn(grad_outputs.T, inputs.T) and inputs.size(1) < grad_outputs.size(1):
        return gemm(inputs.T, grad_outputs.T).T  # oneDNN copies the left side, the smaller here
    return gemm(grad_outputs.T, inputs.T)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _IS_AMD
        and _HAS_ONEDNN
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * len(right) >= _SMALLEST_FOR_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )


def linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, recomputes: bool = True
) -> Tensor:
    """`F.linear`. With `recomputes`, an input marked by `recompute.mark` is not saved."""
    if torch.is_autocast_enabled(inputs.device.type):
        return F.linear(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    shape = (*inputs.shape[:-1], len(weight))
    if not torch.compiler.is_compiling():
        recomputation = how_to_recompute(inputs if recomputes else inputs.detach())
        return _linear(rows, weight, bias, recomputation).view(shape)
    handle = handle_of(weight)
    # If the inputs need no gradient, the compiler would drop the operator that adds in place.
    if handle is None or not inputs.requires_grad:
        return F.linear(inputs, weight, bias)
    output: Tensor = _TracedLinear.apply(rows, weight, handle)  # type: ignore[no-untyped-call]
    output = output.view(shape)
    return output if bias is None else output + bias


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, recomputation: Recomputation
    ) -> Tensor:
        ctx.weight = weight  # with its attributes, which a saved tensor may lose
        ctx.make_inputs, sources = recomputation
        ctx.save_for_backward(*sources if weight.requires_grad else ())
        return gemm(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        grad_weight = None
        needs_inputs, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradient.contiguous()
        grad_inputs = gemm(gradient, weight.T) if needs_inputs else None
        if needs_weight:
            inputs = ctx.make_inputs(*ctx.saved_tensors).flatten(0, -2)
            if (total := gradient_buffer(weight)) is not None:
                add_weight_gradient(total, gradient, inputs)
            else:
                grad_weight = weight_gradient(gradient, inputs)
        return grad_inputs, grad_weight, gradient.sum(0) if needs_bias else None, None


@torch.library.custom_op("megatron_bridge::linear_backward", mutates_args=())
def _linear_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
    """Return the inputs' gradient, and add the weight's to a buffer that the compiler cannot see.

    DDP's buffers are views of one tensor, which a graph could change only by copying it whole.
    """
    if (total := gradient_buffer(weight_for_handle(handle))) is not None:
        add_weight_gradient(total, gradient, inputs)
    return gemm(gradient, weight.T)


@_linear_backward.register_fake
def _(gradient: Tensor, inputs: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
    return inputs.new_empty(inputs.shape)


class _TracedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, handle: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight, handle)
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _linear_backward(gradient.contiguous(), *ctx.saved_tensors), None, None


class _Embedding(torch.autograd.Function):
    """The backward pass adds to the rows that were read, instead of filling a whole table."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
        (ids,) = ctx.saved_tensors
        total = gradient_buffer(ctx.weight)
        if total is None or total.dtype != torch.float32:  # 16 bits would round at every row
            dense = torch.ops.aten.embedding_dense_backward
            return None, dense(gradient, ids, len(ctx.weight), -1, False)
        total.index_add_(0, ids.flatten(), gradient.flatten(0, -2).float())
        return None, None


_linear: Callable[[Tensor, Tensor, Tensor | None, Recomputation], Tensor] = _LinearFunction.apply
embedding: Callable[[Tensor, Tensor], Tensor] = _Embedding.apply
