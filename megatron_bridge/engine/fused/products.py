"""The matrix products of a linear layer, and its weight's gradient added where DDP keeps it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.engine.fused.remaking import Remake, how_to_remake

# torch sends fp32 products to MKL, which on AMD's processors reaches half of oneDNN's rate.
_IS_AMD = str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")
_HAS_ONEDNN = torch.backends.mkldnn.is_available()
# In multiplications. Below it, calling oneDNN takes longer than the product.
_SMALLEST_FOR_ONEDNN = 1 << 22
_BLOCK = 8192
_IN_PLACE = "accumulates_in_place"


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`, for matrices, outside autograd."""
    if _suits_onednn(left, right):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
        return result
    return F.linear(left, right, bias)


def add_weight_gradient(total: Tensor, of_outputs: Tensor, inputs: Tensor) -> None:
    """`total += of_outputs.T @ inputs`. `total` may be in fp32 where the others are not."""
    if _suits_onednn(of_outputs.T, inputs.T):
        # oneDNN cannot add in place, and a whole vocabulary's product would raise the peak.
        for rows, part in zip(total.split(_BLOCK), of_outputs.split(_BLOCK, 1), strict=True):
            rows.add_(weight_gradient(part.contiguous(), inputs))
    elif total.dtype == inputs.dtype:
        total.addmm_(of_outputs.T, inputs)
    elif total.is_cuda:
        torch.addmm(total, of_outputs.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.add_(of_outputs.T @ inputs)


def weight_gradient(of_outputs: Tensor, inputs: Tensor) -> Tensor:
    if _suits_onednn(of_outputs.T, inputs.T) and inputs.size(1) < of_outputs.size(1):
        return product(inputs.T, of_outputs.T).T  # it copies a transposed left side: the smaller
    return product(of_outputs.T, inputs.T)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _IS_AMD
        and _HAS_ONEDNN
        and left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * len(right) >= _SMALLEST_FOR_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )


def accumulate_in_place(parameters: Iterable[torch.nn.Parameter]) -> list[Any]:
    """Call it before DDP adds its hooks, and keep the result for as long as those.

    DDP takes either a gradient from autograd or word that it was added already. Which it is gets
    decided for each backward pass, since a patch or a loss may also use a weight the usual way.
    """
    nodes = []
    for parameter in filter(lambda each: each.requires_grad, parameters):
        vars(parameter)[_IN_PLACE] = True
        vars(parameter).pop("zero_out_wgrad", None)  # or DDP would add the placeholder
        placeholder = torch.zeros((), dtype=parameter.dtype, device=parameter.device)

        def tell_ddp(*_: Any, weight: Any = parameter, zero: Tensor = placeholder) -> None:
            weight.grad_added_to_main_grad = weight.grad is None
            if weight.grad is None:
                weight.grad = zero.expand(weight.shape)

        nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
        nodes[-1].register_hook(tell_ddp)
    return nodes


def gradient_buffer(weight: Any) -> Tensor | None:
    """Inside a backward pass: where to add a weight's gradient, unless somebody waits for it."""
    is_awaited = weight._backward_hooks or weight._post_accumulate_grad_hooks
    # That is false within `torch.autograd.grad`, which must leave the buffers alone.
    is_ordinary_pass = torch.autograd._is_checkpoint_valid()
    return (
        weight.main_grad
        if _IN_PLACE in vars(weight) and is_ordinary_pass and not is_awaited
        else None
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, *, remakes: bool = True) -> Tensor:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(inputs.device.type):
        return F.linear(inputs, weight, bias)
    remake = how_to_remake(inputs if remakes else inputs.detach())
    return _linear(inputs.flatten(0, -2), weight, bias, remake).view(
        *inputs.shape[:-1], len(weight)
    )


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """Its backward pass touches the rows that were read, in place of filling a whole table."""
    return _embedding(ids, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, remake: Remake
    ) -> Tensor:
        ctx.weight = weight  # with its marks, which a saved tensor may lose
        ctx.make_inputs, ingredients = remake
        ctx.save_for_backward(*ingredients if weight.requires_grad else ())
        return product(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, of_weight = ctx.weight, None
        needs_inputs, needs_weight, needs_bias, _ = ctx.needs_input_grad
        gradient = gradient.contiguous()
        of_inputs = product(gradient, weight.T) if needs_inputs else None
        if needs_weight:
            inputs = ctx.make_inputs(*ctx.saved_tensors).flatten(0, -2)
            if (total := gradient_buffer(weight)) is not None:
                add_weight_gradient(total, gradient, inputs)
            else:
                of_weight = weight_gradient(gradient, inputs)
        return of_inputs, of_weight, gradient.sum(0) if needs_bias else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None]:
        (ids,), total = ctx.saved_tensors, gradient_buffer(ctx.weight)
        if total is None or total.dtype != torch.float32:  # 16 bits would round at every row
            dense = torch.ops.aten.embedding_dense_backward
            return None, dense(gradient, ids, len(ctx.weight), -1, False)
        total.index_add_(0, ids.flatten(), gradient.flatten(0, -2).float())
        return None, None


_linear: Callable[[Tensor, Tensor, Tensor | None, Remake], Tensor] = _Linear.apply
_embedding: Callable[[Tensor, Tensor], Tensor] = _Embedding.apply
