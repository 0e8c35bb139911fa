"""SwiGLU, rotary positions and the residual addition with its norm, as one kernel each way.

The formulas compute in fp32, and round once at the end.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

P = ParamSpec("P")
T = TypeVar("T")

# A formula is compiled for each shape and type that it meets, and torch would stop at eight.
_MOST_VARIANTS = 256
UNTUNED: dict[str, Any] = {"deterministic": True}
"""For what tensor-parallel ranks each compute for themselves, and never compare."""


def compile_formula(
    formula: Callable[P, T], *, any_rows: bool = False, same_on_all_ranks: bool = False
) -> Callable[P, T]:
    """The kernel stands outside autograd, so that training and evaluation share it.

    Shapes are static. Otherwise the kernel, and the order of its sums, would depend on the shapes
    that came before, and a resumed run would differ. `any_rows` frees the first axis alone.

    On a GPU each process tunes a sum's blocks by timing them, unless it is `same_on_all_ranks`.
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
        if torch.compiler.is_compiling():  # a whole layer is, and takes the formula in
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


def swiglu(both: Tensor) -> Tensor:
    """`silu(gate) * values`, of the two halves of the last axis."""
    return _swiglu(both)


def weighted_swiglu(both: Tensor, weights: Tensor) -> Tensor:
    """`swiglu` times a weight a row, for experts, whose number of rows may change at every call."""
    return _weighted_swiglu(both, weights)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """As `eager.rotate`."""
    return _rotate(heads, table)


def split_and_rotate(mixed: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From `[sequence, batch, groups, a group's queries + 2, size]` to query, key and value."""
    return _split_and_rotate(mixed, table)


def add_and_norm(
    residual: Tensor, branch: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`residual + branch`, and its norm: LayerNorm with a `bias`, and RMSNorm without.

    With no `branch`, the backward pass still adds the two gradients inside its kernel.
    """
    return _add_and_norm(residual, branch, weight, bias, eps)


def _gated(both: Tensor) -> Tensor:
    gate, values = both.float().chunk(2, -1)
    return F.silu(gate) * values


def _gated_gradient(both: Tensor, upstream: Tensor) -> Tensor:
    gate, values = both.float().chunk(2, -1)
    opening = gate.sigmoid()
    of_gate = upstream * values * opening * (1 + gate * (1 - opening))
    return torch.cat([of_gate.to(both.dtype), (upstream * gate * opening).to(both.dtype)], -1)


@compile_formula
def _swiglu_forward(both: Tensor) -> Tensor:
    return _gated(both).to(both.dtype)


@compile_formula
def _swiglu_backward(both: Tensor, upstream: Tensor) -> Tensor:
    return _gated_gradient(both, upstream.float())


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _swiglu_forward(both)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _swiglu_backward(ctx.saved_tensors[0], gradient)


def _weighted(both: Tensor, weights: Tensor) -> Tensor:
    return (_gated(both) * weights[:, None]).to(both.dtype)


def _weighted_gradients(both: Tensor, weights: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    of_weights = (_gated(both) * upstream).sum(-1).to(weights.dtype)
    return _gated_gradient(both, upstream.float() * weights[:, None]), of_weights


_weighted_forward = compile_formula(_weighted, any_rows=True)
_weighted_backward = compile_formula(_weighted_gradients, any_rows=True)


class _WeightedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(both, weights)
        return _weighted_forward(both, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        both, weights = ctx.saved_tensors
        return _weighted_backward(both, weights, gradient)


def _turned(heads: Tensor, table: Tensor, direction: int) -> Tensor:
    values, (cos, sin) = heads.float(), table.float()
    partners = torch.unflatten(values, -1, (2, -1)).flip(-2).flatten(-2)
    turned: Tensor = values * cos + direction * partners * sin
    return turned.to(heads.dtype)


_turn = compile_formula(_turned)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        return _turn(heads, table, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _turn(gradient, ctx.saved_tensors[0], -1), None


@compile_formula
def _split_forward(mixed: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = mixed[..., :-2, :].flatten(2, 3), mixed[..., -2, :], mixed[..., -1, :]
    # As a view, the value would keep the unrotated queries and keys in memory.
    return _turned(query, table, 1), _turned(key, table, 1), value.clone()


@compile_formula
def _split_backward(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    queries = _turned(query, table, -1).unflatten(2, (key.size(2), -1))
    return torch.cat([queries, _turned(key, table, -1).unsqueeze(3), value.unsqueeze(3)], 3)


class _SplitAndRotate(torch.autograd.Function):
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
    total: Tensor, weight: Tensor, of_total: Tensor, of_normed: Tensor, has_bias: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    (standard, scales), upstream = _standardized(total, has_bias, eps), of_normed.float()
    inner = upstream * weight
    through_norm = inner - standard * (inner * standard).mean(-1, keepdim=True)
    if has_bias:
        through_norm = through_norm - inner.mean(-1, keepdim=True)
    return (
        (of_total + through_norm * scales).to(total.dtype),
        (upstream * standard).flatten(0, -2).sum(0).to(weight.dtype),
        upstream.flatten(0, -2).sum(0).to(weight.dtype) if has_bias else None,
    )


_norm_forward = compile_formula(_summed_and_normed, same_on_all_ranks=True)
_norm_backward = compile_formula(_norm_gradients, same_on_all_ranks=True)


class _AddAndNorm(torch.autograd.Function):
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
        ctx.save_for_backward(residual if total is None else total, weight)
        return residual if total is None else total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_total: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        of_sum, of_weight, of_bias = _norm_backward(
            total, weight, of_total, of_normed, ctx.has_bias, ctx.eps
        )
        return of_sum, of_sum if ctx.has_branch else None, of_weight, of_bias, None


_swiglu: Callable[[Tensor], Tensor] = _SwiGlu.apply
_weighted_swiglu: Callable[[Tensor, Tensor], Tensor] = _WeightedSwiGlu.apply
_rotate: Callable[[Tensor, Tensor], Tensor] = _Rotate.apply
_split_and_rotate: Callable[..., tuple[Tensor, Tensor, Tensor]] = _SplitAndRotate.apply
_add_and_norm: Callable[..., tuple[Tensor, Tensor]] = _AddAndNorm.apply
