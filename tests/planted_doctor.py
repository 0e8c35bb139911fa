"""One rank of `doctor`, with faults planted in it: `RANK WORLD_SIZE PORT FAULTS ARGUMENTS...`."""

import os
import platform
import signal
import socket
import sys
import time

import torch
import torch.distributed as dist

from megatron_bridge.cli import app
from megatron_bridge.engine.kernels import eager
from megatron_bridge.training.update import Update


def slow():
    multiply = torch.mm

    def slowly(*arguments, **options):
        time.sleep(0.02)
        return multiply(*arguments, **options)

    torch.mm = slowly


def other_node():
    socket.gethostname = lambda: "odd-one"
    platform.python_version = lambda: "3.99.0"


def wrong_kernel():
    swiglu = eager.swiglu
    eager.swiglu = lambda both: 1.01 * swiglu(both)


def wrong_sums():
    add = dist.all_reduce

    def add_badly(values, *arguments, **options):
        work = add(values, *arguments, **options)
        if values.numel() > 1_000_000:
            values[-1] += 1
        return work

    dist.all_reduce = add_badly


def hung_collective():
    def hang(*arguments, **options):
        time.sleep(600)

    dist.all_reduce = hang


def killed():
    dist.all_reduce = lambda *arguments, **options: os.kill(os.getpid(), signal.SIGKILL)


def drifting_weights():
    """In each run, a little more than in the last: so no layout, resume or replica agrees."""
    update, calls = Update.apply, []

    def update_and_drift(self):
        update(self)
        calls.append(None)
        for shard in self._engine.model.shards:
            shard.parameter.detach().mul_(1 + 0.01 * len(calls))

    Update.apply = update_and_drift


if __name__ == "__main__":
    rank, world_size, port, faults, *arguments = sys.argv[1:]
    os.environ.update(RANK=rank, WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["PATH"] = ""  # without a C++ compiler, no launch waits for the compiled kernels
    for fault in faults.split():
        globals()[fault]()
    app(["doctor", "--device=cpu", *arguments])
