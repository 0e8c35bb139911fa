"""Grouped GEMM over all of an MoE layer's experts, and the permutation of tokens around it.

Each expert keeps its own parameter. If the parameters are evenly spaced in memory, as in DDP's
buffers, one strided view stacks them, and no operator is called once per expert.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_bridge.engine.kernels.compiled import compile_formula
from megatron_bridge.engine.kernels.gradient_buffers import gradient_buffer

# `grouped_mm` wants every row, and every matrix, to start at a multiple of this many bytes.
_ALIGNMENT = 16


def can_group(weight: Tensor) -> bool:
    return all(size * weight.element_size() % _ALIGNMENT == 0 for size in weight.shape)


def grouped_linear(rows: Tensor, ends: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`rows[ends[e - 1] : ends[e]] @ weights[e].T` for each expert `e`. `ends` is in int32."""
    return _grouped_linear(rows, ends, *weights)


def stacked_view(tensors: Sequence[Tensor]) -> Tensor | None:
    """A view that stacks the tensors, if they lie at equal, aligned steps in one storage."""
    first = tensors[0]
    addresses = [each.data_ptr() for each in tensors]
    steps = {after - before for before, after in itertools.pairwise(addresses)} or {first.nbytes}
    storages = {each.untyped_storage().data_ptr() for each in tensors}
    step = min(steps)
    is_even = len(steps) == 1 and len(storages) == 1 and step >= first.nbytes
    if not is_even or step % _ALIGNMENT or addresses[0] % _ALIGNMENT:
        return None
    strides = step // first.element_size(), *first.stride()
    return first.detach().as_strided((len(tensors), *first.shape), strides)


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    view = stacked_view(weights)
    return torch.stack(list(weights)) if view is None else view


def _grouped_gemm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Under expert parallelism a rank may get no row at all, and then launches no kernel."""
    if left.numel():
        return F.grouped_mm(left, right, offs=ends)
    shape = len(left), right.size(-1)
    return left.new_zeros(shape if right.dim() == 3 else (len(ends), *shape))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights  # FSDP may move them before the backward pass
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[2:]) else None, ends)
        return _grouped_gemm(rows, _stacked(weights).mT, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, ends = ctx.saved_tensors
        weights, gradient = ctx.weights, gradient.contiguous()
        grad_rows, grad_weights = None, [None] * len(weights)
        if ctx.needs_input_grad[0]:
            grad_rows = _grouped_gemm(gradient, _stacked(weights), ends)
        if rows is None:
            return grad_rows, None, *grad_weights
        stacked = _grouped_gemm(gradient.T, rows, ends)
        buffers = [each for each in map(gradient_buffer, weights) if each is not None]
        if len(buffers) < len(weights):
            return grad_rows, None, *stacked.unbind()
        if (totals := stacked_view(buffers)) is not None:
            totals.add_(stacked)
        else:  # DDP has padded the end of a bucket between two of them
            torch._foreach_add_(buffers, stacked.to(buffers[0].dtype).unbind())
        return grad_rows, None, *grad_weights


class Routes(NamedTuple):
    """The router's choices. A row is a pair of token and expert, sorted by expert, then token."""

    choices: Tensor
    """For each row, its index in the flattened `[tokens, top k]`."""
    tokens: Tensor
    """For each row, its token."""
    rows: Tensor
    """`[tokens, top k]`: each token's rows."""
    counts: Tensor
    """How many rows each expert has."""


def find_routes(chosen: Tensor, num_experts: int) -> Routes:
    """Sort the `[tokens, top k]` expert numbers, without synchronizing with the device."""
    experts, choices = chosen.flatten().sort(stable=True)
    places = torch.arange(max(len(choices), num_experts + 1), device=chosen.device)
    rows = torch.empty_like(choices).scatter_(0, choices, places[: len(choices)])
    counts = torch.searchsorted(experts, places[: num_experts + 1]).diff()
    return Routes(choices, choices // chosen.size(1), rows.view_as(chosen), counts)


@compile_formula
def _compiled_sums(rows: Tensor, places: Tensor) -> Tensor:
    return rows[places].sum(1)


def _sums(rows: Tensor, places: Tensor, is_compiled: bool) -> Tensor:
    if is_compiled:
        return _compiled_sums(rows, places)
    return F.embedding_bag(places, rows.detach(), mode="sum")


# Each is the other's backward pass. Both only gather: atomic adds would not be deterministic.
class _Permute(torch.autograd.Function):
    """Copies each token once for each of its experts."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routes: Routes, is_compiled: bool) -> Tensor:
        ctx.places, ctx.is_compiled = routes.rows, is_compiled
        return tokens.index_select(0, routes.tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _sums(gradient, ctx.places, ctx.is_compiled), None, None


class _Unpermute(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Routes, is_compiled: bool) -> Tensor:
        ctx.tokens = routes.tokens
        return _sums(rows, routes.rows, is_compiled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.tokens), None, None


_grouped_linear: Callable[..., Tensor] = _GroupedLinear.apply
permute: Callable[[Tensor, Routes, bool], Tensor] = _Permute.apply
unpermute: Callable[[Tensor, Routes, bool], Tensor] = _Unpermute.apply
