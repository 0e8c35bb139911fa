"""Measures matmul throughput and all-reduce bandwidth, and finds slow ranks (stragglers)."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

# Healthy GPUs of one model are within about 10% of each other. CPU cores vary more: other programs
# use them too, and two hyperthreads on one core each run at half speed.
_SLOW_FRACTION = {"cuda": 0.8, "cpu": 1 / 3}
_MATMUL_SECONDS = {"cuda": 1.5, "cpu": 0.15}
_ALL_REDUCE_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
_ALL_REDUCE_ROUNDS = 5


class AllReduce(NamedTuple):
    mebibytes: int
    bus_gb_per_second: float
    is_correct: bool


def matmul_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float16


def measure_matmul(device: torch.device) -> float:
    """TFLOP/s in the fastest round, after a warm-up that brings a GPU to its power limit."""
    if device.type == "cuda":
        side, repeats = 8192, 20
    else:  # shorter than a time slice, so that some round is undisturbed even on a busy machine
        side, repeats = 256 * round(torch.get_num_threads() ** (1 / 3)), 1
    left, right, product = torch.randn(3, side, side, device=device, dtype=matmul_dtype(device))

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(left, right, out=product)

    def best_round() -> float:
        end = time.monotonic() + _MATMUL_SECONDS[device.type]
        best = _seconds(multiply, device)
        while time.monotonic() < end:
            best = min(best, _seconds(multiply, device))
        return best

    best_round()
    return 2 * side**3 * repeats / best_round() / 1e12


def median_rate(rates: Mapping[int, float]) -> float:
    """The upper median, so that of two ranks or two nodes the faster sets the standard."""
    return statistics.median_high(rates.values())


def slow_ranks(rates: Mapping[int, float], device_type: str) -> list[int]:
    least = _SLOW_FRACTION[device_type] * median_rate(rates)
    return [rank for rank, rate in rates.items() if rate < least]


def measure_all_reduce(device: torch.device) -> AllReduce:
    """Time the default process group. The bus bandwidth is defined as in nccl-tests."""
    count, size = dist.get_world_size(), _ALL_REDUCE_BYTES[device.type]
    values = torch.empty(size // 4, dtype=torch.float32, device=device)
    expected = sum(map(_contribution, range(count)))
    times, is_correct = [], True
    for _ in range(_ALL_REDUCE_ROUNDS):
        values.fill_(_contribution(dist.get_rank()))
        dist.all_reduce(values.new_zeros(1))  # so that the ranks start together
        times.append(_seconds(lambda: dist.all_reduce(values), device))
        is_correct &= bool((values == expected).all())
    return AllReduce(size >> 20, 2 * (count - 1) / count * size / min(times) / 1e9, is_correct)


def _contribution(rank: int) -> int:
    """A small integer, so that the sum is exact in any order."""
    return 1 + rank % 7


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start
