"""Ranks and commands fork from one process that has done the slow imports."""

import functools
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

import shared_gpus
import torch

import megatron_bridge
from megatron_bridge.launch.local import make_room_for_a_socket

# What ranks would otherwise each import for themselves. On a GPU, these may initialise CUDA.
_LIBRARIES = ["pytest", "hypothesis", "datasets", "peft", "torch._inductor.compile_fx"]


@functools.cache
def _our_modules():
    """All but the entry points. They are found, since the fork server ignores a wrong name."""
    package = Path(megatron_bridge.__file__).parent
    files = [file for file in sorted(package.rglob("[!_]*.py")) if file.parent.name != "launch"]
    return [".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files]


def start_fork_server():
    """Unless it is running. The launcher then uses it in place of its own."""
    libraries = [] if torch.cuda.is_available() else [*_our_modules(), *_LIBRARIES]
    multiprocessing.set_forkserver_preload([*libraries, "megatron_bridge.launch.preload"])
    make_room_for_a_socket()
    forkserver.ensure_running()


def run_forked(module, arguments, cwd=None, timeout=200, host=None, **variables):
    """As `subprocess.run` of `python -m MODULE`, with its output captured. See `hosts.Host`."""
    start_fork_server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = multiprocessing.get_context("forkserver").Process(
            target=_run,
            args=(module, arguments, cwd or os.getcwd(), os.environ | variables, outputs, host),
        )
        process.start()
        try:
            process.join(timeout)
            if process.is_alive():
                raise subprocess.TimeoutExpired(arguments, timeout)
        finally:
            process.kill()
            process.join()
        texts = [path.read_text() for path in outputs]
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _run(module, arguments, cwd, environment, outputs, host):
    if host is not None:
        host.enter()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # which the fork server ignores
        signal.signal(number, signal.SIG_DFL)
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.path.insert(0, os.getcwd())
    sys.argv[1:] = arguments
    with shared_gpus.as_inherited():
        runpy.run_module(module, run_name="__main__", alter_sys=True)
