"""How a step's time and memory change with more ranks, more steps and a larger model."""

import functools
import itertools
import logging
import math
import os
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from workloads import WORKLOADS, Workload, llama

from megatron_bridge import Hook, Trainer
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.launch.local import run_local

LAYOUTS = {
    "one rank": (1, {}),
    "DP2": (2, {}),
    "PP2 x VPP2": (2, {"pp": 2, "vpp": 2}),
    "the same, as 1 + 1 + 2 + 0 layers": (2, {"pp": 2, "vpp": 2, "layers_per_chunk": [1, 1, 2, 0]}),
}


class StepTimer(Hook):
    _marks: list = []  # noqa: RUF012

    def on_step_start(self, event):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        started = time.perf_counter()
        for _ in range(20):  # fixed work, to measure the machine's current speed
            torch.ones(128, 128) @ torch.ones(128, 128)
        self._marks.append((started, time.perf_counter(), peak))


def watch(recipe, threads, placement):
    """For each step: its seconds, the growth of peak memory in MiB, and the fixed work's time."""
    torch.set_num_threads(threads)
    logging.disable(logging.INFO)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    Trainer(recipe, hooks=[hook := StepTimer()], placement=placement).fit()
    return [(b[0] - a[1], b[2] - before, b[1] - b[0]) for a, b in itertools.pairwise(hook._marks)]


def run(workload, folder, options, steps, ranks=1, threads=2, parallel=None):
    overrides = [f"parallel.{key}={value}" for key, value in (parallel or {}).items()]
    overrides += [*options.set, f"train.train_iters={steps + 1}"]
    recipe = workload.recipe(Path(folder), options.device, overrides)
    return run_local(functools.partial(watch, recipe, threads), ranks, timeout=1800)[0]


def seconds(steps):
    return statistics.median(step[0] for step in steps)


def over_ranks(options):
    """The reference model on one batch of 16 microbatches, with one thread per rank."""
    workload = replace(WORKLOADS["reference"], micro_batch_size=1, microbatches=16)
    steps = {name: [] for name in LAYOUTS}
    with tempfile.TemporaryDirectory() as folder:
        for name, (ranks, parallel) in [*LAYOUTS.items()] * 2:
            steps[name] += run(workload, folder, options, 5, ranks, 1, parallel=parallel)[1:]
    for name, taken in steps.items():
        ratio = seconds(steps["one rank"]) / seconds(taken)
        print(f"{name:<36}{workload.tokens / seconds(taken):>8,.0f} tokens/s{ratio:>8.2f}")


def over_steps_and_sizes(options):
    def line(label, steps):
        print(f"{label:<24}{seconds(steps) * 1e3:>8.1f} ms a step{steps[-1][1]:>8,.0f} MiB", end="")
        print(f"{statistics.median(step[2] for step in steps) * 1e3:>8.2f} ms for the fixed work")

    with tempfile.TemporaryDirectory() as folder:
        steps = run(Workload(llama(2, 64, 176, 4, 2, 512), 64, 4, 2), folder, options, 3000)
    line("steps 101 to 300", steps[100:300])
    line("steps 2,801 to 3,000", steps[2800:])
    for config in llama(4, 256, 704, 4, 2, 8192), llama(12, 576, 1536, 9, 3, 14336):
        shapes = parameter_shapes(ModelConfig(**config, seq_length=512), config["vocab_size"])
        size = sum(map(math.prod, shapes.values()))
        with tempfile.TemporaryDirectory() as folder:
            line(
                f"{size / 1e6:.1f}M parameters",
                run(Workload(config, 512, 1, 2), folder, options, 6)[1:],
            )
