"""A contender's process. It takes a step whenever it is told to, and reports how long that took.

It may import the package of another checkout, so it runs our trainer through the public API only.
"""

import importlib
import logging
import os
import re
import sys
import time
import traceback
import warnings
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from protocol import CHECKED_STEPS, Step
from safetensors.torch import load_file, save_file

from megatron_bridge import Hook, Trainer


def peak_resident_bytes():
    """Not `ru_maxrss`, which a new process inherits."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Turns:
    """Reports a step, and waits to be told to take another."""

    def __init__(self, pipe, device):
        self._pipe = pipe
        self._is_cuda = device == "cuda"
        self._started = time.perf_counter()

    def __call__(self, loss, norm, batches=()):
        if self._is_cuda:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._started
        peak = torch.cuda.max_memory_allocated() if self._is_cuda else peak_resident_bytes()
        try:
            self._pipe.send(Step(seconds, loss, norm, peak, batches))
            self._pipe.recv()
        except (EOFError, OSError):
            os._exit(0)  # without a last save
        self._started = time.perf_counter()


class TakeTurns(Hook):
    """Times from one step's start to the next, which includes the whole loop and its hooks."""

    weights_file: Path | None = None

    _turns: Turns
    _figures: tuple = ()
    _batches: list = []  # noqa: RUF012

    def on_train_start(self, event):
        if self.weights_file is not None:
            shapes = event.run.parameter_shapes  # without the vocabulary's padding
            weights = {
                name: parameter.detach()[: shapes[name][0]].to("cpu", copy=True).contiguous()
                for name, parameter in event.run.parameters().items()
            }
            save_file(weights, self.weights_file)

    def on_step_start(self, event):
        if event.step > 1:
            self._turns(*self._figures, self._batches)
        self._batches = []

    def on_forward_end(self, event):
        if event.step <= CHECKED_STEPS:
            self._batches.append({key: value.cpu().numpy() for key, value in event.batch.items()})

    def on_step_end(self, event):
        self._figures = event.loss, event.grad_norm


def contend(job, turns):
    torch.backends.mkldnn.enabled = job.onednn
    recipe = job.workload.recipe(job.folder, job.device, job.overrides)
    weights_file = job.folder / "weights.safetensors"
    if job.peer is None:
        hook = TakeTurns(weights_file=weights_file if job.shares_weights else None)
        hook._turns = turns
        Trainer(recipe, hooks=[hook]).fit()
        return
    # Peers always run with this checkout, so they may import its internals.
    from megatron_bridge.engine.compat.cpu_tuning import freed_memory_kept

    steps = [
        [{key: torch.from_numpy(value) for key, value in batch.items()} for batch in step]
        for step in job.batches
    ]
    train = getattr(importlib.import_module(job.peer.module), job.peer.function)
    # The same malloc settings as our trainer, which tunes them on a CPU only.
    with freed_memory_kept() if job.device == "cpu" else nullcontext():
        train(recipe, lambda: load_file(weights_file, job.device), steps, turns)


def main(descriptor, *early_imports):
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    pipe = Connection(int(descriptor))
    try:
        for module in early_imports:
            importlib.import_module(module)
        job = pipe.recv()
        contend(job, Turns(pipe, job.device))
    except EOFError:
        pass  # a spare that was never needed
    except Exception as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
