"""Each kernel beside its plain formula, on inputs small enough to try before every run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.engine.kernels import attention, compiled, eager, grouped, linear, logits
from megatron_bridge.engine.kernels.choice import Mode


class Case(NamedTuple):
    """Both functions take tensors of these shapes, and return a tensor or several."""

    kernel: Callable[..., Any]
    formula: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]


class Heads(NamedTuple):
    """What decides whether an attention kernel can serve a model."""

    size: int = 64
    is_grouped: bool = True
    causal: bool = True
    has_fewer_queries: bool = False
    """As under context parallelism."""

    def shapes(self, *leading: int) -> list[tuple[int, ...]]:
        groups = 2 if self.is_grouped else 4
        return [(*leading, count, self.size) for count in (4, groups, groups)]


_EPS = 1e-5


def loss_case(mode: Mode) -> Case:
    """The kernel has no backward pass of its own: the gradient is one of its results."""
    real, targets = 300, torch.arange(24) * 17 - 30  # some are another rank's

    def kernel(values: Tensor, factors: Tensor) -> tuple[Tensor, ...]:
        chunk = logits.LOGITS[mode](values.detach().clone(), mine(values), real)
        logsumexp, target = chunk.statistics()
        return logsumexp, target, chunk.gradient(logsumexp, *factors.detach().float())

    def formula(values: Tensor, factors: Tensor) -> tuple[Tensor, ...]:
        is_target = mine(values)[:, None] == torch.arange(values.size(1))
        softmax = F.pad(values[:, :real].softmax(1), (0, values.size(1) - real))
        gradient = factors[0, :, None] * softmax - factors[1, :, None] * is_target
        return values[:, :real].logsumexp(1), (values * is_target).sum(1), gradient

    def mine(values: Tensor) -> Tensor:
        return targets.where(targets < real, values.size(1)).to(values.device)

    return Case(kernel, formula, [(24, 320), (2, 24)])


def swiglu_case(mode: Mode) -> Case:
    kernels = compiled if mode == "compiled" else eager
    return Case(kernels.swiglu, _swiglu, [(6, 3, 80)])


def norm_case(mode: Mode, has_bias: bool = False) -> Case:
    def kernel(residual: Tensor, branch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if mode == "compiled":
            return compiled.add_and_norm(residual, branch, weight, bias, _EPS)
        return (total := residual + branch), eager.rms_norm(total, weight, _EPS)

    def formula(residual: Tensor, branch: Tensor, weight: Tensor, bias: Any = 0) -> Any:
        total = residual + branch
        values = total - total.mean(-1, keepdim=True) if has_bias else total
        return total, values / (
            values.square().mean(-1, keepdim=True) + _EPS
        ).sqrt() * weight + bias

    vectors = [(40,), (40,)] if has_bias else [(40,)]
    return Case(kernel, formula, [(6, 3, 40), (6, 3, 40), *vectors])


def rotation_case(mode: Mode) -> Case:
    positions, frequencies = torch.arange(18).view(3, 6) % 7, 100 ** -torch.linspace(0, 1, 8)

    def split(mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mixed[..., :-2, :].flatten(2, 3), mixed[..., -2, :], mixed[..., -1, :]

    def kernel(mixed: Tensor) -> tuple[Tensor, ...]:
        table = eager.rotary_table(positions, frequencies, mixed.dtype).to(mixed.device)
        if mode == "compiled":
            return compiled.split_and_rotate(mixed, table)
        query, key, value = split(mixed)
        return eager.rotate(query, table), eager.rotate(key, table), value

    def turned(heads: Tensor) -> Tensor:
        angles = (positions.T[:, :, None, None] * frequencies).double()
        pairs = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    def formula(mixed: Tensor) -> tuple[Tensor, ...]:
        query, key, value = split(mixed)
        return turned(query), turned(key), value

    return Case(kernel, formula, [(6, 3, 2, 4, 16)])


def weight_gradient_case() -> Case:
    def kernel(total: Tensor, of_outputs: Tensor, inputs: Tensor) -> Tensor:
        total = total.detach().to(torch.float32, copy=True)
        linear.add_weight_gradient(total, of_outputs.detach(), inputs.detach())
        return total

    return Case(kernel, lambda total, g, x: total + g.T @ x, [(48, 32), (24, 48), (24, 32)])


def experts_case(mode: Mode) -> Case:
    """The third of four experts gets no token, and the others get odd numbers of them."""
    chosen = torch.tensor([[0, 1], [3, 0], [1, 3], [3, 1], [0, 3]]).repeat(3, 1)
    kernels, is_compiled = (compiled, True) if mode == "compiled" else (eager, False)

    def kernel(tokens: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        routes = grouped.find_routes(chosen.to(tokens.device), len(first))
        ends = routes.counts.cumsum(0, dtype=torch.int32)
        rows = grouped.permute(tokens, routes, is_compiled)
        both = grouped.grouped_linear(rows, ends, first.unbind())
        gated = kernels.weighted_swiglu(both, weights.flatten().float()[routes.choices])
        rows = grouped.grouped_linear(gated, ends, second.unbind())
        return grouped.unpermute(rows, routes, is_compiled)

    def formula(tokens: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        gated = _swiglu(torch.einsum("th,tkfh->tkf", tokens, first[chosen]))
        return torch.einsum("tk,tkf,tkhf->th", weights, gated, second[chosen])

    return Case(kernel, formula, [(15, 32), (15, 2), (4, 48, 32), (4, 32, 24)])


def attention_case(name: str, heads: Heads) -> Case:
    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention.attend(query, key, value, heads.causal, 0.0, name)

    def formula(*tensors: Tensor) -> Tensor:
        rows = zip(*(each.unbind(1) for each in tensors), strict=True)
        return torch.stack([_attention(q, k, v, heads.causal) for q, k, v in rows], 1)

    return Case(kernel, formula, heads.shapes(256, 2))


def packed_attention_case(name: str, heads: Heads) -> Case:
    keys = [200, 1, 55]
    queries = [136, 1, 20] if heads.has_fewer_queries else keys

    def kernel(*tensors: Tensor) -> Tensor:
        return attention.attend_packed(tensors, (queries, keys), heads.causal, 0.0, name)

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        documents = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([_attention(*each, heads.causal) for each in documents])

    return Case(kernel, formula, [heads.shapes(sum(queries))[0], *heads.shapes(sum(keys))[1:]])


def _swiglu(both: Tensor) -> Tensor:
    gate, values = both.chunk(2, -1)
    return gate * gate.sigmoid() * values


def _attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.size(2) ** 0.5
    if causal:
        visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril(len(key) - len(query))
        scores = scores.where(visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value)
