"""The time of attention's forward and backward pass with a sliding window, and without one.

python benchmarks/windows.py

It runs on one thread of a CPU, with 4 heads of 64 features. The best of three rounds counts.
"""

import time

import torch

from megatron_bridge.engine.kernels.attention import attend
from megatron_bridge.engine.kernels.blockwise import Scores

WINDOW, ROUNDS = 512, 3


def seconds(length: int, scores: Scores) -> float:
    heads = [torch.randn(length, 1, 4, 64, requires_grad=True) for _ in range(3)]
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        attend(*heads, True, 0.0, "sdpa", scores).sum().backward()
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"| Tokens | Full attention | A window of {WINDOW} | Speed-up |\n|---|---|---|---|")
    for length in 1024, 4096, 16384:
        full, windowed = (seconds(length, each) for each in (Scores(), Scores(window=WINDOW)))
        print(f"| {length:,} | {full:.3f} s | {windowed:.3f} s | {full / windowed:.1f} |")
