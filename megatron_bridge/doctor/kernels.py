"""One verdict from all ranks' checks of their kernels."""

import textwrap
from collections.abc import Mapping

import torch

from megatron_bridge.doctor.findings import Check, Findings
from megatron_bridge.engine.kernels.checks import KernelCheck, check_kernels, failed
from megatron_bridge.engine.low_precision import scaled_mm

_WIDTH = 79


def try_kernels(device: torch.device) -> list[KernelCheck]:
    return [*check_kernels(device), _try_fp8(device)]


def _try_fp8(device: torch.device) -> KernelCheck:
    name = "fp8 products"
    if reason := scaled_mm.why_unavailable(device):
        return KernelCheck(name, "absent", reason)
    try:
        scaled_mm.check(device)
    except Exception as error:  # whatever a compiler or a library raises
        return failed(name, error)
    return KernelCheck(name, "ok", "as the emulated ones")


def judge_kernels(findings: Findings, results: Mapping[int, list[KernelCheck]]) -> Check:
    """A kernel that is absent is no fault, but the row names it."""
    problems: dict[int, str | None] = {}
    right: dict[str, None] = {}
    absences: dict[str, list[int]] = {}
    for rank, checks in results.items():
        wrong = [f"{each.name}: {each.detail}" for each in checks if each.status == "failed"]
        problems[rank] = "\n".join(wrong) or None
        right |= {each.name: None for each in checks if each.status == "ok"}
        absent: dict[str, list[str]] = {}
        for each in checks:
            if each.status == "absent":
                absent.setdefault(each.detail, []).append(each.name)
        for reason, names in absent.items():
            absences.setdefault(f"{', '.join(names)} ({reason})", []).append(rank)
    lines = textwrap.wrap(f"{len(right)} match their formulas: {', '.join(right)}", _WIDTH)
    lines += [f"absent on {findings.name_ranks(ranks)}: {what}" for what, ranks in absences.items()]
    return findings.verdict("kernels", problems, "\n".join(lines))
