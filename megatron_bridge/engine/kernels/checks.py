"""Checks each kernel against a reference formula, forward and backward, on this rank's device.

The inputs are small enough for the checks to run before every run on a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_bridge.engine.kernels import attention, compiled, eager, grouped, linear, logits
from megatron_bridge.engine.kernels.blockwise import Scores
from megatron_bridge.engine.kernels.choice import Mode
from megatron_bridge.errors import first_line

_EPS = 1e-5
# For the error's norm, relative to the norm of the result in fp64. A wrong kernel gives about 1.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Case(NamedTuple):
    """A kernel and its reference. Both take tensors of `shapes`, and return one or more tensors."""

    kernel: Callable[..., Any]
    formula: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]


class Heads(NamedTuple):
    """The properties of a model's attention that decide which kernels can compute it."""

    size: int = 64
    is_grouped: bool = True
    causal: bool = True
    has_fewer_queries: bool = False
    """Fewer queries than keys, as under context parallelism."""
    scores: Scores = attention.PLAIN

    def shapes(self, *leading: int) -> list[tuple[int, ...]]:
        groups = 2 if self.is_grouped else 4
        return [(*leading, count, self.size) for count in (4, groups, groups)]


def loss_case(mode: Mode) -> Case:
    """The kernel has no backward pass of its own: the gradient is one of its results."""
    real = 300
    targets = torch.arange(24) * 17 - 30  # some lie in another rank's part of the vocabulary

    def kernel(values: Tensor, factors: Tensor) -> tuple[Tensor, ...]:
        chunk = logits.LOGITS[mode](values.detach().clone(), local_targets(values), real)
        logsumexp, target = chunk.statistics()
        return logsumexp, target, chunk.gradient(logsumexp, *factors.detach().float())

    def formula(values: Tensor, factors: Tensor) -> tuple[Tensor, ...]:
        is_target = local_targets(values)[:, None] == torch.arange(values.size(1))
        softmax = F.pad(values[:, :real].softmax(1), (0, values.size(1) - real))
        gradient = factors[0, :, None] * softmax - factors[1, :, None] * is_target
        return values[:, :real].logsumexp(1), (values * is_target).sum(1), gradient

    def local_targets(values: Tensor) -> Tensor:
        return targets.where(targets < real, values.size(1)).to(values.device)

    return Case(kernel, formula, [(24, 320), (2, 24)])


def swiglu_case(mode: Mode) -> Case:
    kernels = compiled if mode == "compiled" else eager
    return Case(kernels.swiglu, _swiglu, [(6, 3, 80)])


def norm_case(mode: Mode, has_bias: bool = False) -> Case:
    def kernel(residual: Tensor, branch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if mode == "compiled":
            return compiled.add_and_norm(residual, branch, weight, bias, _EPS)
        total = residual + branch
        return total, eager.rms_norm(total, weight, _EPS)

    def formula(residual: Tensor, branch: Tensor, weight: Tensor, bias: Any = 0) -> Any:
        total = residual + branch
        values = total - total.mean(-1, keepdim=True) if has_bias else total
        rms = (values.square().mean(-1, keepdim=True) + _EPS).sqrt()
        return total, values / rms * weight + bias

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

    def rotated(heads: Tensor) -> Tensor:
        angles = (positions.T[:, :, None, None] * frequencies).double()
        pairs = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    def formula(mixed: Tensor) -> tuple[Tensor, ...]:
        query, key, value = split(mixed)
        return rotated(query), rotated(key), value

    return Case(kernel, formula, [(6, 3, 2, 4, 16)])


def weight_gradient_case() -> Case:
    def kernel(total: Tensor, grad_outputs: Tensor, inputs: Tensor) -> Tensor:
        total = total.detach().to(torch.float32, copy=True)
        linear.add_weight_gradient(total, grad_outputs.detach(), inputs.detach())
        return total

    return Case(kernel, lambda total, g, x: total + g.T @ x, [(48, 32), (24, 48), (24, 32)])


def experts_case(mode: Mode) -> Case:
    """The third of four experts gets no token, and the others get odd numbers of them."""
    chosen = torch.tensor([[0, 1], [3, 0], [1, 3], [3, 1], [0, 3]]).repeat(3, 1)
    is_compiled = mode == "compiled"
    kernels = compiled if is_compiled else eager

    def kernel(tokens: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        routes = grouped.find_routes(chosen.to(tokens.device), len(first))
        ends = routes.counts.cumsum(0, dtype=torch.int32)
        rows = grouped.permute(tokens, routes, is_compiled)
        gate_up = grouped.grouped_linear(rows, ends, first.unbind())
        gated = kernels.weighted_swiglu(gate_up, weights.flatten().float()[routes.choices])
        rows = grouped.grouped_linear(gated, ends, second.unbind())
        return grouped.unpermute(rows, routes, is_compiled)

    def formula(tokens: Tensor, weights: Tensor, first: Tensor, second: Tensor) -> Tensor:
        gated = _swiglu(torch.einsum("th,tkfh->tkf", tokens, first[chosen]))
        return torch.einsum("tk,tkf,tkhf->th", weights, gated, second[chosen])

    return Case(kernel, formula, [(15, 32), (15, 2), (4, 48, 32), (4, 32, 24)])


def attention_case(name: str, heads: Heads) -> Case:
    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention.attend(query, key, value, heads.causal, 0.0, name, heads.scores)

    def formula(*tensors: Tensor) -> Tensor:
        rows = zip(*(each.unbind(1) for each in tensors), strict=True)
        return torch.stack([_attention(q, k, v, heads.causal, heads.scores) for q, k, v in rows], 1)

    return Case(kernel, formula, heads.shapes(256, 2))


def packed_attention_case(name: str, heads: Heads) -> Case:
    keys = [200, 1, 55]
    queries = [136, 1, 20] if heads.has_fewer_queries else keys

    def kernel(*tensors: Tensor) -> Tensor:
        return attention.attend_packed(
            tensors, (queries, keys), heads.causal, 0.0, name, heads.scores
        )

    def formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        documents = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
        return torch.cat([_attention(*each, heads.causal, heads.scores) for each in documents])

    return Case(kernel, formula, [heads.shapes(sum(queries))[0], *heads.shapes(sum(keys))[1:]])


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, values = gate_up.chunk(2, -1)
    return gate * gate.sigmoid() * values


def _attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, how: Scores = attention.PLAIN
) -> Tensor:
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (how.scale or query.size(2) ** -0.5)
    if how.softcap:
        scores = how.softcap * (scores / how.softcap).tanh()
    if causal:
        visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril(len(key) - len(query))
        if how.window:
            visible = visible.triu(len(key) - len(query) - how.window + 1)
        scores = scores.where(visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value)


class KernelCheck(NamedTuple):
    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str


def check(name: str, case: Case, device: torch.device, dtype: torch.dtype) -> KernelCheck:
    """Run one case. It leaves the global random generators alone, and never raises."""
    # A GPU may be set to multiply fp32 as TF32, which has the mantissa of fp16.
    rounds_as = torch.float16 if device.type == "cuda" and dtype == torch.float32 else dtype
    try:
        error = relative_error(case, device, dtype)
    except Exception as failure:  # whatever a compiler or a library raises
        return failed(name, failure)
    if error <= _TOLERANCES[rounds_as]:
        return KernelCheck(name, "ok", f"within {error:.1e} of its formula")
    return KernelCheck(name, "failed", f"differs from its formula by {error:.2g}")


def failed(name: str, error: Exception) -> KernelCheck:
    return KernelCheck(name, "failed", f"{type(error).__name__}: {first_line(error):.300}")


@torch.enable_grad()
def relative_error(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error among the outputs and the inputs' gradients."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    values = [draw(shape) for shape in case.shapes]
    ours = [each.to(device, copy=True).requires_grad_() for each in values]
    exact = [each.double().requires_grad_() for each in values]
    got, wanted = tree_leaves(case.kernel(*ours)), tree_leaves(case.formula(*exact))
    if got[0].requires_grad:
        upstream = [draw(each.shape) for each in wanted]
        got += torch.autograd.grad(got, ours, [each.to(device) for each in upstream])
        wanted += torch.autograd.grad(wanted, exact, [each.double() for each in upstream])
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).detach().max())  # NaN, if any is


def available_attention_kernels(
    heads: Heads, device: torch.device, dtype: torch.dtype
) -> tuple[list[str], list[str]]:
    """The kernels for whole rows and for packed ones, fastest first."""
    query, key, _ = (
        torch.zeros(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in heads.shapes(256, 2)
    )
    return attention.available_kernels(query, key, heads.causal)


def check_kernels(device: torch.device) -> list[KernelCheck]:
    """Check every kernel, in the dtype that this device usually trains in. Not a collective."""
    dtype = torch.float32
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if is_native else torch.float16
    cases = _cases_in("eager") | {"weight gradients": weight_gradient_case()}
    absent: dict[str, str] = {}
    if reason := compiled.missing_compiler(device):
        absent = dict.fromkeys(_cases_in("compiled"), reason)
    else:
        cases |= _cases_in("compiled")
    heads = Heads()
    whole, packed = available_attention_kernels(heads, device, dtype)
    cases |= {f"{name} attention": attention_case(name, heads) for name in whole}
    for name in *attention.PACKED, "sdpa":
        if name in packed:
            cases[f"{name} packed attention"] = packed_attention_case(name, heads)
        elif device.type == "cuda":
            absent[f"{name} packed attention"] = "not installed, or not for this GPU"
    return [
        *(check(name, case, device, dtype) for name, case in cases.items()),
        *(KernelCheck(name, "absent", reason) for name, reason in absent.items()),
    ]


def _cases_in(mode: Mode) -> dict[str, Case]:
    return {
        f"{mode} loss": loss_case(mode),
        f"{mode} norm": norm_case(mode),
        f"{mode} swiglu": swiglu_case(mode),
        f"{mode} rotation": rotation_case(mode),
        f"{mode} experts": experts_case(mode),
    }
