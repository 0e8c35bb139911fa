"""Runs the checks in order. All ranks receive every rank's results, and so agree on the outcome."""

import functools
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from rich.filesize import decimal

from megatron_bridge.doctor import nodes, shared_folder, speed, training_checks
from megatron_bridge.doctor.rendezvous import StoreGroup
from megatron_bridge.doctor.results import CheckResult, DoctorReport
from megatron_bridge.doctor.timeouts import call_with_timeout
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.engine.distributed.devices import claim_device
from megatron_bridge.engine.kernels.checks import KernelCheck, check_kernels, failed
from megatron_bridge.engine.low_precision import torch_backend
from megatron_bridge.placement import Placement
from megatron_bridge.testing import tiny_recipe

T = TypeVar("T")

_MATMUL_RETRIES = 2
_ROW_WIDTH = 79


class _AbortChecks(Exception):
    """Some ranks cannot continue, so all later checks are skipped."""

    def __init__(self, problems: dict[int, str | None], during: str = "") -> None:
        self.problems, self.during = problems, during


class CheckRunner:
    def __init__(
        self, group: StoreGroup, placement: Placement, scratch: Path, device: str, timeout: float
    ) -> None:
        self.report = DoctorReport(placement.world_size)
        self._group, self._placement = group, placement
        self._scratch, self._timeout = scratch, timeout
        self._settings: dict[str, Any] = {
            "device": device,
            # Longer than the doctor's timeout, since NCCL's kills the process without a report.
            "parallel.distributed_timeout_minutes": 5 + 2 * timeout / 60,
        }
        self._device = torch.device("cpu")
        self._training = training_checks.TrainingChecks(placement, scratch, self._settings)

    def checks(self) -> Iterator[CheckResult]:
        """Yield each result as soon as it is known, after adding it to `report`."""
        aborted_by: str | None = None
        for name, run_check in (
            ("rendezvous", self._rendezvous),
            ("nodes", lambda: nodes.compare_nodes(self.report)),
            ("device", self._devices),
            ("folder", self._folder),
            ("matmul", self._matmul),
            ("all_reduce", self._all_reduce),
            ("kernels", self._kernels),
            ("layouts", self._layouts),
            ("resume", self._resume),
            ("hooks", self._hooks),
        ):
            obstacle = aborted_by
            if name in ("layouts", "resume", "hooks") and "folder" in self.report.failed:
                obstacle = obstacle or "folder"
            if obstacle:
                check = CheckResult(name, "skipped", f"since {obstacle} failed")
            else:
                try:
                    check = run_check()
                except _AbortChecks as abort:
                    aborted_by = name
                    check = self.report.summarize(name, abort.problems, "")
                    check = replace(check, detail=abort.during + check.detail)
            self.report.checks.append(check)
            yield check

    def _on_each_rank(self, work: Callable[[], T], during: str = "") -> dict[int, T]:
        def on_the_device() -> T:
            if self._device.type == "cuda":  # each thread has a current device of its own
                torch.cuda.set_device(self._device)
            return work()

        asked = self._group.present
        attempts = self._group.gather(lambda: call_with_timeout(self._timeout, on_the_device))
        silent = dict.fromkeys(set(asked) - attempts.keys(), "no answer: dead, frozen or cut off")
        failed = {rank: each for rank, each in attempts.items() if each.problem}
        # A rank that hung or lost a connection was most likely waiting for one of these ranks.
        causes = {r: each for r, each in failed.items() if not (each.is_stuck or each.lost_a_peer)}
        blamed = causes if causes or silent else failed
        if silent or blamed:
            problems = {rank: each.problem for rank, each in blamed.items()}
            raise _AbortChecks({**silent, **problems}, during)
        return {rank: cast(T, each.value) for rank, each in attempts.items()}

    def _on_rank_0(self, work: Callable[[], T]) -> T:
        return cast(T, self._on_each_rank(lambda: None if self._placement.rank else work())[0])

    def _rendezvous(self) -> CheckResult:
        count = self._placement.world_size
        missing = set(range(count)) - set(self._group.present)
        inventories = self._on_each_rank(lambda: nodes.take_inventory(self._settings["device"]))
        self.report.nodes = nodes.group_into_nodes(inventories)
        if missing:
            problem = (
                f"not there after {self._timeout:g} s. See the launcher's log for it, "
                "and whether its node can reach rank 0's."
            )
            raise _AbortChecks(dict.fromkeys(missing, problem))
        return CheckResult("rendezvous", "ok", f"{count} ranks met" if count > 1 else "one rank")

    def _devices(self) -> CheckResult:
        claims = self._on_each_rank(lambda: claim_device(self._settings["device"], self._placement))
        if problems := nodes.device_problems(claims):
            raise _AbortChecks(problems)
        self._device = torch.device(claims[self._placement.rank].device)
        kind = "CUDA, with NCCL" if self._device.type == "cuda" else "the CPU, with Gloo"
        return CheckResult("device", "ok", f"training would use {kind}")

    def _folder(self) -> CheckResult:
        scratch = self._scratch
        rank, count = self._placement.rank, self._placement.world_size
        problems = {0: self._on_rank_0(lambda: shared_folder.make_scratch(scratch))}
        if not any(problems.values()):
            problems = self._on_each_rank(lambda: shared_folder.write_marker(scratch, rank))
        if not any(problems.values()):
            problems = self._on_rank_0(lambda: shared_folder.find_missing_markers(scratch, count))
        detail = ""
        if not any(problems.values()):
            free = decimal(self._on_rank_0(lambda: shutil.disk_usage(scratch).free))
            state = "shared by all ranks" if count > 1 else "writable"
            detail = f"{scratch.parent.absolute()} is {state}, with {free} free"
        return self.report.summarize("folder", problems, detail)

    def _matmul(self) -> CheckResult:
        device, rank = self._device, self._placement.rank
        rates = self._on_each_rank(lambda: speed.measure_matmul(device))

        def again_if_slow() -> float:
            is_slow = rank in speed.slow_ranks(rates, device.type)
            return speed.measure_matmul(device) if is_slow else 0.0

        for _ in range(_MATMUL_RETRIES):  # the other ranks idle, in case they were the cause
            if speed.slow_ranks(rates, device.type):
                again = self._on_each_rank(again_if_slow)
                rates = {each: max(rates[each], again[each]) for each in rates}
        self.report.matmul_tflops = [rates[each] for each in sorted(rates)]
        usual = speed.median_rate(rates)
        dtype = str(speed.matmul_dtype(device)).removeprefix("torch.")
        problems: dict[int, str | None] = {
            each: f"slow, at {rates[each]:.3g} TFLOP/s against the median of {usual:.3g}"
            for each in speed.slow_ranks(rates, device.type)
        }
        detail = f"{usual:.3g} TFLOP/s in {dtype}"
        if len(rates) > 1:
            slowest = min(rates, key=rates.__getitem__)
            who = self.report.name_ranks([slowest])
            detail += f" at the median; the slowest is {who}, at {rates[slowest]:.3g}"
        return self.report.summarize("matmul", problems, detail)

    def _all_reduce(self) -> CheckResult:
        if self._placement.world_size == 1:
            return CheckResult("all_reduce", "skipped", "it needs two ranks or more")

        def measure() -> speed.AllReduce:
            with connect(tiny_recipe(self._scratch, self._settings), self._placement) as world:
                return speed.measure_all_reduce(world.device)

        results = self._on_each_rank(measure)
        rate = min(each.bus_gb_per_second for each in results.values())
        self.report.all_reduce_gb_per_second = rate
        problems = {r: None if each.is_correct else "a wrong sum" for r, each in results.items()}
        detail = f"{rate:.3g} GB/s of bus bandwidth, on {results[0].mebibytes} MiB"
        return self.report.summarize("all_reduce", problems, detail)

    def _kernels(self) -> CheckResult:
        results = self._on_each_rank(lambda: [*check_kernels(self._device), _try_fp8(self._device)])
        return _summarize_kernels(self.report, results)

    def _layouts(self) -> CheckResult:
        count = self._placement.world_size
        problems = self._on_each_rank(self._training.train_reference)
        if any(problems.values()):
            raise _AbortChecks(problems)
        layouts = training_checks.other_layouts(count)
        for name in layouts:
            trial = functools.partial(self._training.try_layout, name)
            problems = self._on_each_rank(trial, during=f"with {name}, ")
            if any(problems.values()):
                break
        detail = f"the same run with {', '.join(layouts)}"
        if count == 1:
            detail += ". One rank cannot show parallel layouts"
        elif training_checks.model_parallel_size(count) == 1:
            detail += f". {count} ranks cannot share a tiny model by tp or pp"
        return self.report.summarize("layouts", problems, detail)

    def _resume(self) -> CheckResult:
        stop, steps = training_checks.STOP, training_checks.STEPS
        detail = f"stopped after step {stop} of {steps}, and resumed bit for bit"
        problems = self._on_each_rank(self._training.try_resume)
        return self.report.summarize("resume", problems, detail)

    def _hooks(self) -> CheckResult:
        results = self._on_each_rank(self._training.try_requests)
        usual = Counter(weights for _, weights in results.values()).most_common(1)[0][0]
        problems = {
            rank: problem or (None if weights == usual else "its weights are not the other ranks'")
            for rank, (problem, weights) in results.items()
        }
        asked = "asked to skip, evaluate, save, roll back and stop"
        detail = f"rank {len(results) - 1} alone {asked}, and all ranks did"
        if len(results) == 1:
            detail = f"a hook {asked}, and the run did. One rank cannot show that ranks agree"
        return self.report.summarize("hooks", problems, detail)


def _try_fp8(device: torch.device) -> KernelCheck:
    name = "fp8 products"
    if reason := torch_backend.why_unavailable(device):
        return KernelCheck(name, "absent", reason)
    try:
        torch_backend.check(device)
    except Exception as error:  # whatever a compiler or a library raises
        return failed(name, error)
    return KernelCheck(name, "ok", "as the emulated ones")


def _summarize_kernels(
    report: DoctorReport, results: Mapping[int, list[KernelCheck]]
) -> CheckResult:
    """An unavailable kernel is listed, but does not fail the check."""
    problems: dict[int, str | None] = {}
    right: dict[str, None] = {}
    absences: dict[str, list[int]] = {}
    for rank, checks in results.items():
        wrong = [f"{each.name}: {each.detail}" for each in checks if each.status == "failed"]
        problems[rank] = "\n".join(wrong) or None
        absent: dict[str, list[str]] = {}
        for each in checks:
            if each.status == "ok":
                right[each.name] = None
            elif each.status == "absent":
                absent.setdefault(each.detail, []).append(each.name)
        for reason, names in absent.items():
            absences.setdefault(f"{', '.join(names)} ({reason})", []).append(rank)
    lines = textwrap.wrap(f"{len(right)} match their formulas: {', '.join(right)}", _ROW_WIDTH)
    lines += [f"absent on {report.name_ranks(ranks)}: {what}" for what, ranks in absences.items()]
    return report.summarize("kernels", problems, "\n".join(lines))
