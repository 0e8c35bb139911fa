"""Fused kernels made by `torch.compile`: SwiGLU, RoPE, and the residual addition with its norm.

Each has one kernel per direction. The formulas compute in fp32, and round once at the end.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_bridge.engine.kernels.eager import rotate_with, with_backward

P = ParamSpec("P")
T = TypeVar("T")

# A formula is compiled for each shape and dtype, and torch's default limit is eight.
_MOST_VARIANTS = 256
UNTUNED: dict[str, Any] = {"deterministic": True}
"""Turns autotuning off, for results that each tensor-parallel rank computes and that must match."""


def compile_formula(
    formula: Callable[P, T], *, any_rows: bool = False, same_on_all_ranks: bool = False
) -> Callable[P, T]:
    """Compile `formula` outside autograd, so that training and evaluation share the kernel.

    Shapes are static. Otherwise the kernel, and the order of its sums, would depend on earlier
    shapes, and a resumed run would differ. `any_rows` makes only the first axis dynamic.

    On a GPU each process autotunes a reduction's block sizes, unless `same_on_all_ranks` is set.
    """

    @functools.cache
    def kernel() -> Callable[..., T]:  # not at import, since loading the compiler takes seconds
        return torch.compile(formula, dynamic=False, options=UNTUNED if same_on_all_ranks else None)

    def prepared(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        argument = argument.detach()
        if any_rows:
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        return argument

    @functools.wraps(formula)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():  # a whole layer is being compiled: inline the formula
            return formula(*args, **kwargs)
        function = kernel()
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            return function(*map(prepared, args), **kwargs)

    return run


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` lacks for this device, if anything."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type == "cuda":
        return None if has_triton() else "Triton is not installed, or does not support this GPU"
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "there is no C++ compiler"
    return None


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * values`, where gate and values are the two halves of the last axis."""
    return with_backward(_swiglu_forward, _swiglu_backward, gate_up)


def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """`swiglu` times a weight per row, for MoE experts, whose row count changes between calls."""
    return with_backward(_weighted_forward, _weighted_backward, gate_up, weights)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Apply RoPE, like `eager.rotate`."""
    return rotate_with(_rotate_kernel, heads, table)


def _gated(gate_up: Tensor) -> Tensor:
    gate, values = gate_up.float().chunk(2, -1)
    return F.silu(gate) * values


def _gated_gradient(gate_up: Tensor, upstream: Tensor) -> Tensor:
    gate, values = gate_up.float().chunk(2, -1)
    sigmoid = gate.sigmoid()
    grad_gate = upstream * values * sigmoid * (1 + gate * (1 - sigmoid))
    dtype = gate_up.dtype
    return torch.cat([grad_gate.to(dtype), (upstream * gate * sigmoid).to(dtype)], -1)


@compile_formula
def _swiglu_forward(gate_up: Tensor) -> Tensor:
    return _gated(gate_up).to(gate_up.dtype)


@compile_formula
def _swiglu_backward(gate_up: Tensor, upstream: Tensor) -> Tensor:
    return _gated_gradient(gate_up, upstream.float())


def _weighted(gate_up: Tensor, weights: Tensor) -> Tensor:
    return (_gated(gate_up) * weights[:, None]).to(gate_up.dtype)


def _weighted_gradients(gate_up: Tensor, weights: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
    grad_weights = (_gated(gate_up) * upstream).sum(-1).to(weights.dtype)
    return _gated_gradient(gate_up, upstream.float() * weights[:, None]), grad_weights


_weighted_forward = compile_formula(_weighted, any_rows=True)
_weighted_backward = compile_formula(_weighted_gradients, any_rows=True)


def _rotated(heads: Tensor, table: Tensor, direction: int) -> Tensor:
    values = heads.float()
    cos, sin = table.float()
    partners = torch.unflatten(values, -1, (2, -1)).flip(-2).flatten(-2)
    rotated: Tensor = values * cos + direction * partners * sin
    return rotated.to(heads.dtype)


_rotate_kernel = compile_formula(_rotated)


@compile_formula
def _split_forward(mixed: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = mixed[..., :-2, :].flatten(2, 3), mixed[..., -2, :], mixed[..., -1, :]
    # As a view, the value would keep the unrotated queries and keys in memory.
    return _rotated(query, table, 1), _rotated(key, table, 1), value.clone()


@compile_formula
def _split_backward(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    queries = _rotated(query, table, -1).unflatten(2, (key.size(2), -1))
    return torch.cat([queries, _rotated(key, table, -1).unsqueeze(3), value.unsqueeze(3)], 3)


class _SplitAndRotate(torch.autograd.Function):
    """Splits `[sequence, batch, groups, group's queries + 2, size]` into Q, K and V, with RoPE."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(table)
        return _split_forward(mixed, table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, None]:
        return _split_backward(query, key, value, ctx.saved_tensors[0]), None


def _standardized(values: Tensor, is_centered: bool, eps: float) -> tuple[Tensor, Tensor]:
    values = values.float()
    if is_centered:
        values = values - values.mean(-1, keepdim=True)
    scales = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    return values * scales, scales


def _summed_and_normed(
    residual: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor | None, Tensor]:
    total = residual if branch is None else residual + branch
    normed = _standardized(total, bias is not None, eps)[0] * weight
    normed = normed if bias is None else normed + bias
    return None if branch is None else total, normed.to(total.dtype)


def _norm_gradients(
    total: Tensor, weight: Tensor, grad_total: Tensor, grad_norm: Tensor, has_bias: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    standard, scales = _standardized(total, has_bias, eps)
    upstream = grad_norm.float()
    inner = upstream * weight
    through_norm = inner - standard * (inner * standard).mean(-1, keepdim=True)
    if has_bias:
        through_norm = through_norm - inner.mean(-1, keepdim=True)
    return (
        (grad_total + through_norm * scales).to(total.dtype),
        (upstream * standard).flatten(0, -2).sum(0).to(weight.dtype),
        upstream.flatten(0, -2).sum(0).to(weight.dtype) if has_bias else None,
    )


_norm_forward = compile_formula(_summed_and_normed, same_on_all_ranks=True)
_norm_backward = compile_formula(_norm_gradients, same_on_all_ranks=True)


class _AddAndNorm(torch.autograd.Function):
    """Returns `residual + branch` and its norm: LayerNorm with a `bias`, and RMSNorm without.

    With no `branch`, the backward pass still adds the two gradients inside its kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        residual: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        total, normed = _norm_forward(residual, branch, weight, bias, eps)
        ctx.has_branch, ctx.has_bias, ctx.eps = branch is not None, bias is not None, eps
        total = residual if total is None else total
        ctx.save_for_backward(total, weight)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor, grad_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        gradients = _norm_backward(total, weight, grad_total, grad_normed, ctx.has_bias, ctx.eps)
        grad_sum, grad_weight, grad_bias = gradients
        return grad_sum, grad_sum if ctx.has_branch else None, grad_weight, grad_bias, None


split_and_rotate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = _SplitAndRotate.apply
add_and_norm: Callable[..., tuple[Tensor, Tensor]] = _AddAndNorm.apply
