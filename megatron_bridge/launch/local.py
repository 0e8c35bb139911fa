"""Several ranks on this machine."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.placement import Placement
from megatron_bridge.core.failures import is_lost_connection

T = TypeVar("T")

# After a failure, how long the other ranks have to notice it and clean up.
_GRACE_SECONDS = 3.0


class RankError(RuntimeError):
    """A rank failed. The message holds its traceback."""


@dataclass(frozen=True)
class _Failure:
    error: BaseException
    is_first_hand: bool
    """False for a rank that only lost its connection to another."""


def run_local(work: Callable[[Placement], T], nproc: int, timeout: float | None = None) -> list[T]:
    """Call `work` on `nproc` ranks, and return what each returned. No rank outlives the call.

    `work` and its results are pickled. A failure is raised once, from the rank that caused it.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megatron_bridge.launch.preload"])
    processes: list[BaseProcess] = []
    # Not by multiprocessing's pickler, which passes a tensor as memory shared with its sender.
    pickled = pickle.dumps(work)
    pipes: dict[Any, int] = {}
    with tempfile.TemporaryDirectory(prefix="megatron-hooks-") as folder:
        try:
            for rank in range(nproc):
                placement = Placement(
                    rank, nproc, rank, rendezvous=f"file://{Path(folder, 'store')}"
                )
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=_rank, args=(pickled, placement, dict(os.environ), writer)
                )
                process.start()
                writer.close()
                processes.append(process)
                pipes[reader] = rank
            return _collect(processes, pipes, timeout)
        except KeyboardInterrupt:  # the terminal sent it to the ranks too
            _join(processes, _GRACE_SECONDS)
            raise
        finally:
            for each in processes:
                each.kill()
                each.join()


def _collect(
    processes: list[BaseProcess], pipes: dict[Any, int], timeout: float | None
) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[_Failure] = []
    deadline = None if timeout is None else time.monotonic() + timeout
    while pipes and (ready := wait(list(pipes), deadline and max(0, deadline - time.monotonic()))):
        for pipe in ready:
            rank = pipes.pop(pipe)
            results[rank] = _receive(pipe, processes[rank], rank)
            if isinstance(results[rank], _Failure):
                deadline = deadline if failures else time.monotonic() + _GRACE_SECONDS
                failures.append(results[rank])
    if failures:
        raise max(failures, key=lambda failure: failure.is_first_hand).error
    if pipes:
        raise TimeoutError(f"ranks {sorted(pipes.values())} did not finish in {timeout} s")
    _join(processes, None)
    return [results[rank] for rank in range(len(processes))]


def _receive(pipe: Any, process: BaseProcess, rank: int) -> Any:
    try:
        with pipe:
            return pickle.loads(pipe.recv_bytes())
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = (
            f"was killed by {signal.Signals(-code).name}"
            if code < 0
            else f"exited with status {code}"
        )
        return _Failure(RankError(f"rank {rank} {how}."), is_first_hand=True)


def _join(processes: list[BaseProcess], timeout: float | None) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    for process in processes:
        process.join(deadline and max(0, deadline - time.monotonic()))


def _rank(
    work: bytes,
    placement: Placement,
    environment: dict[str, str],
    pipe: Connection,
) -> None:
    os.environ.clear()  # it is the fork server's, which may be long out of date
    os.environ.update(environment)
    threading.Thread(target=_follow_the_launcher, daemon=True).start()
    _share_the_cores(placement.world_size)
    try:
        pipe.send_bytes(pickle.dumps(pickle.loads(work)(placement)))
    except InputError as error:
        pipe.send(_Failure(InputError(str(error)), is_first_hand=True))
    except KeyboardInterrupt as error:
        pipe.send(_Failure(error, is_first_hand=True))
    except Exception as error:
        report = RankError(f"rank {placement.rank} failed:\n{traceback.format_exc().rstrip()}")
        pipe.send(_Failure(report, is_first_hand=not is_lost_connection(error)))


def _follow_the_launcher() -> None:
    """A launcher that was killed cannot end its ranks."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)


def _share_the_cores(nproc: int) -> None:
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // nproc))
