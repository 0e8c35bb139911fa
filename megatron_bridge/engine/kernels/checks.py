"""Tries kernels against their formulas, forward and backward, on this rank's device."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from megatron_bridge.engine.kernels import attention, formulas
from megatron_bridge.engine.kernels.choice import Mode
from megatron_bridge.engine.kernels.compiling import missing_compiler
from megatron_bridge.engine.kernels.formulas import Case, Heads
from megatron_bridge.errors import first_line

# Of the error's norm, relative to the formula's in fp64. A wrong kernel is off by about 1.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class KernelCheck(NamedTuple):
    name: str
    status: Literal["ok", "failed", "absent"]
    detail: str


def check(name: str, case: Case, device: torch.device, dtype: torch.dtype) -> KernelCheck:
    """It draws from no global generator, and never raises."""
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
    """The largest among the results and the inputs' gradients."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    values = [drawn(shape) for shape in case.shapes]
    ours = [each.to(device, copy=True).requires_grad_() for each in values]
    exact = [each.double().requires_grad_() for each in values]
    got, wanted = _listed(case.kernel(*ours)), _listed(case.formula(*exact))
    if got[0].requires_grad:
        upstream = [drawn(each.shape) for each in wanted]
        got += torch.autograd.grad(got, ours, [each.to(device) for each in upstream])
        wanted += torch.autograd.grad(wanted, exact, [each.double() for each in upstream])
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(got, wanted, strict=True)]
    return float(torch.stack(errors).detach().max())  # NaN, if any is


def attention_at_hand(
    heads: Heads, device: torch.device, dtype: torch.dtype
) -> tuple[list[str], list[str]]:
    """The kernels for whole rows and for packed ones, fastest first."""
    query, key, _ = (
        torch.zeros(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in heads.shapes(256, 2)
    )
    return attention.kernels_at_hand(query, key, heads.causal)


def check_kernels(device: torch.device) -> list[KernelCheck]:
    """Every kernel, in the type that this device usually trains in. No collective."""
    dtype = torch.float32
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if is_native else torch.float16
    cases = _cases_in("eager") | {"weight gradients": formulas.weight_gradient_case()}
    absent: dict[str, str] = {}
    if lack := missing_compiler(device):
        absent = dict.fromkeys(_cases_in("compiled"), lack)
    else:
        cases |= _cases_in("compiled")
    whole, packed = attention_at_hand(heads := Heads(), device, dtype)
    cases |= {f"{name} attention": formulas.attention_case(name, heads) for name in whole}
    for name in *attention.PACKED, "sdpa":
        if name in packed:
            cases[f"{name} packed attention"] = formulas.packed_attention_case(name, heads)
        elif device.type == "cuda":
            absent[f"{name} packed attention"] = "not installed, or not for this GPU"
    return [
        *(check(name, case, device, dtype) for name, case in cases.items()),
        *(KernelCheck(name, "absent", reason) for name, reason in absent.items()),
    ]


def _cases_in(mode: Mode) -> dict[str, Case]:
    return {
        f"{mode} loss": formulas.loss_case(mode),
        f"{mode} norm": formulas.norm_case(mode),
        f"{mode} swiglu": formulas.swiglu_case(mode),
        f"{mode} rotation": formulas.rotation_case(mode),
        f"{mode} experts": formulas.experts_case(mode),
    }


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)
