"""The whole trainer and each peer take a step in turns, each in a process of its own."""

import contextlib
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from peers import PEERS

from megatron_bridge import Hook, Trainer
from megatron_bridge.engine.allocator import freed_memory_kept
from megatron_bridge.hooks.trackers.flops import known_peak_tflops

CHECKED_STEPS = 3
TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}  # fp32 and bf16
NORM_TOLERANCE = 2e-2  # on a CPU, torch's norm of a large tensor is itself off by a percent


def most_resident():
    """Not `ru_maxrss`, which a new process inherits."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Turns:
    """In a contender's process: reports a step, and waits to be told to take another."""

    def __init__(self, pipe, device):
        self._pipe, self._is_cuda, self._started = pipe, device == "cuda", time.perf_counter()

    def __call__(self, loss, norm, batches=None):
        if self._is_cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        peak = torch.cuda.max_memory_allocated() if self._is_cuda else most_resident()
        self._pipe.send(
            {"seconds": seconds, "loss": loss, "norm": norm, "peak": peak, "batches": batches}
        )
        goes_on = self._pipe.recv()
        self._started = time.perf_counter()
        return goes_on


class TakeTurns(Hook):
    """From one step's start to the next, so that all of the loop and its hooks is timed."""

    _turns: Turns
    _figures: tuple = ()
    _batches: list = []  # noqa: RUF012

    def on_step_start(self, event):
        if event.step > 1 and not self._turns(*self._figures, self._batches):
            os._exit(0)  # without a last save
        self._batches = []

    def on_forward_end(self, event):
        if event.step <= CHECKED_STEPS:
            self._batches.append({key: value.cpu().numpy() for key, value in event.batch.items()})

    def on_step_end(self, event):
        self._figures = event.loss, event.grad_norm


def contend(pipe, name, workload, recipe, batches, onednn):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    torch.backends.mkldnn.enabled = onednn
    turns = Turns(pipe, recipe.device)
    with freed_memory_kept():  # the same allocator settings for all
        if name in PEERS:
            steps = [[{k: torch.from_numpy(v) for k, v in b.items()} for b in s] for s in batches]
            PEERS[name](workload, recipe, steps, turns)
        else:
            hook = TakeTurns()
            hook._turns = turns
            Trainer(recipe, hooks=[hook]).fit()


class Contender:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=contend, args=(theirs, *arguments))
        self._process.start()
        theirs.close()
        self.first = [self._pipe.recv()]
        self.first += [self.step() for _ in range(CHECKED_STEPS - 1)]

    def step(self):
        time.sleep(0.25)  # until the other's threads have stopped spinning
        self._pipe.send(True)
        return self._pipe.recv()

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(False)
        self._process.join()


def matmul_rates(device):
    """FLOP/s, at best, of a large square product."""
    dtype, size = (torch.bfloat16, 8192) if device == "cuda" else (torch.float32, 2048)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    ways = {"torch.mm": lambda: matrix @ matrix}
    if device == "cpu" and torch.backends.mkldnn.is_available():
        ways["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(
            matrix, matrix, None, "none", [], ""
        )
    rates = dict.fromkeys(ways, 0.0)
    for name, multiply in [*ways.items()] * 10:
        started = time.perf_counter()
        multiply()[0, 0].item()
        rates[name] = max(rates[name], 2 * size**3 / (time.perf_counter() - started))
    if device == "cuda" and (peak := known_peak_tflops(torch.cuda.get_device_name())):
        rates["the GPU's peak (MFU)"] = peak * 1e12
    return rates


def compare(workload, options):
    device, onednn = options.device, not options.no_onednn
    peers = [name for name in options.peers if name != "megatron" or workload.suits_stock_layers]
    print(f"{'':<14}{'tokens/s':>10}{'ours':>10}{'ratio':>8}{'peak MiB':>10}{'loss off by':>13}")
    all_ours = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = workload.recipe(Path(folder), device, compile=options.compile)
        with contextlib.closing(Contender("ours", workload, recipe, None, onednn)) as ours:
            batches = [step["batches"] for step in ours.first]
            for name in peers:
                peer = Contender(name, workload, recipe, batches, onednn)
                with contextlib.closing(peer):
                    off = check_same(name, peer.first, ours.first, device)
                    mine, theirs = zip(
                        *[(ours.step(), peer.step()) for _ in range(workload.turns)], strict=True
                    )
                all_ours += mine
                us, them = (rate(workload, steps) for steps in (mine, theirs))
                figures = f"{them:>10,.0f}{us:>10,.0f}{us / them:>8.2f}"
                print(
                    f"{name:<14}{figures}{theirs[-1]['peak'] / 2**20:>10,.0f}{off:>13.1e}",
                    flush=True,
                )
            all_ours.append(ours.step())
    us = rate(workload, all_ours)
    print(f"{'ours':<14}{us:>10,.0f}{'':>18}{all_ours[-1]['peak'] / 2**20:>10,.0f}")
    for name, flops in matmul_rates(device).items():
        print(f"{us * workload.flops_per_token / flops:.0%} of {name}: {flops / 1e9:,.0f} GFLOP/s")


def check_same(name, theirs, ours, device):
    """At first any model's loss is about log(vocabulary), so the gradient norm is compared too."""
    off = {
        key: max(abs(a[key] / b[key] - 1) for a, b in zip(theirs, ours, strict=True))
        for key in ("loss", "norm")
    }
    if not (off["loss"] <= TOLERANCE[device] and off["norm"] <= NORM_TOLERANCE):
        raise SystemExit(f"{name} computes something else: off by {off}")
    return off["loss"]


def rate(workload, steps):
    return workload.tokens / statistics.median(step["seconds"] for step in steps)
