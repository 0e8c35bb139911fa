"""Launches ranks on this machine, forwards signals to them, and restarts them after a failure."""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import get_temp_dir
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

from megatron_bridge.errors import InputError, RestartableError, SaveError, is_lost_connection
from megatron_bridge.launchers import new_launcher
from megatron_bridge.placement import Placement


class SignalForwarder:
    """Each rank has its own process group, so it gets each signal once, from this class only."""

    def __init__(self) -> None:
        self.ranks: list[int] = []
        self.received: list[int] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGTSTP):
                    undo.callback(signal.signal, number, signal.signal(number, self._forward))
            yield

    def send(self, number: int) -> None:
        for pid in self.ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill_all(self) -> None:
        """Kill the ranks and their child processes."""
        self.send(signal.SIGKILL)
        while self.ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.ranks.pop(), signal.SIGKILL)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTSTP:  # Ctrl-Z
            self.send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.send(signal.SIGCONT)
            return
        is_repeated = number in self.received
        self.received.append(number)
        self.send(number)
        if number == signal.SIGINT and is_repeated:
            raise KeyboardInterrupt


T = TypeVar("T")

# How long the other ranks get to notice a failure and clean up.
_GRACE_SECONDS = 3.0
_POLL_SECONDS = 0.2
_MAX_SOCKET_FOLDER_LENGTH = 70  # a socket's path is limited to 103 bytes, and Python adds 32
_log = logging.getLogger(__name__)


class RankError(RuntimeError):
    """A rank failed. The message holds its traceback, unless the process died without one."""

    def __init__(self, message: str, killed_by: signal.Signals | None = None) -> None:
        super().__init__(message)
        self.killed_by = killed_by


@dataclass(frozen=True)
class _RankFailure:
    error: BaseException
    is_root_cause: bool
    """False for a rank that only lost its connection to another."""


def run_local(
    work: Callable[[Placement], T], nproc: int, timeout: float | None = None, max_restarts: int = 0
) -> list[T]:
    """Call `work` on `nproc` ranks, and return what each returned. No process outlives the call.

    `work` and its results are pickled. Only the error of the rank that failed first is raised.
    """
    # multiprocessing's own pickler would share a tensor's memory between the processes.
    pickled = pickle.dumps(work)
    forwarder, variables = SignalForwarder(), new_launcher()
    with forwarder.listening():
        for restart in range(1, max_restarts + 1):
            try:
                return _attempt(pickled, nproc, timeout, forwarder, variables)
            except RankError as error:
                if forwarder.received:
                    raise
                _log.warning("%s\nRestart %d of %d.", error, restart, max_restarts)
        return _attempt(pickled, nproc, timeout, forwarder, variables)


def _attempt(
    work: bytes,
    nproc: int,
    timeout: float | None,
    forwarder: SignalForwarder,
    variables: dict[str, str],
) -> list[Any]:
    make_room_for_a_socket()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["megatron_bridge.launch.preload"])
    processes: list[BaseProcess] = []
    pipes: dict[Any, int] = {}
    with tempfile.TemporaryDirectory(prefix="megatron-hooks-") as folder:
        try:
            for rank in range(nproc):
                placement = Placement(
                    rank=rank,
                    world_size=nproc,
                    local_rank=rank,
                    on_one_machine=True,
                    rendezvous=f"file://{Path(folder, 'store')}",
                )
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=_rank, args=(work, placement, os.environ | variables, writer)
                )
                with writer:
                    _start(process, forwarder)
                processes.append(process)
                pipes[reader] = rank
            results = _collect(processes, pipes, timeout)
            _join(processes, _GRACE_SECONDS)
            return results
        except KeyboardInterrupt:
            _join(processes, _GRACE_SECONDS / 3)
            raise
        finally:
            forwarder.kill_all()
            _join(processes, None)


def make_room_for_a_socket() -> None:
    """If TMPDIR is too long for the fork server's socket, put multiprocessing's folder in /tmp."""
    if len(os.fsencode(tempfile.gettempdir())) > _MAX_SOCKET_FOLDER_LENGTH:
        chosen, tempfile.tempdir = tempfile.tempdir, "/tmp"
        try:
            get_temp_dir()
        finally:
            tempfile.tempdir = chosen


def _start(process: BaseProcess, forwarder: SignalForwarder) -> None:
    try:
        process.start()
    except (EOFError, OSError):
        if not forwarder.received:
            raise
    if process.pid is not None:
        forwarder.ranks.append(process.pid)
    if forwarder.received:  # nothing has been trained yet, so there is nothing to save
        raise KeyboardInterrupt


def _collect(
    processes: list[BaseProcess], pipes: dict[Any, int], timeout: float | None
) -> list[Any]:
    results: dict[int, Any] = {}
    failures: list[_RankFailure] = []
    deadline = time.monotonic() + (timeout or float("inf"))
    while pipes and time.monotonic() < deadline:
        wait(list(pipes), _POLL_SECONDS)
        # A rank's own children may hold its pipe open after it has died.
        for pipe in [p for p, rank in pipes.items() if not processes[rank].is_alive() or p.poll()]:
            rank = pipes.pop(pipe)
            results[rank] = _receive(pipe, processes[rank], rank)
            if isinstance(results[rank], _RankFailure):
                if not failures:
                    deadline = time.monotonic() + _GRACE_SECONDS
                failures.append(results[rank])
    if failures:
        raise max(failures, key=lambda failure: failure.is_root_cause).error
    if pipes:
        raise TimeoutError(f"ranks {sorted(pipes.values())} did not finish in {timeout} s")
    return [results[rank] for rank in range(len(processes))]


def _receive(pipe: Any, process: BaseProcess, rank: int) -> Any:
    with pipe, suppress(EOFError, OSError):
        if pipe.poll():
            return pickle.loads(pipe.recv_bytes())
    process.join()
    code = process.exitcode or 0
    killer = signal.Signals(-code) if code < 0 else None
    how = f"was killed by {killer.name}" if killer else f"exited with status {code}"
    return _RankFailure(RankError(f"rank {rank} {how}.", killer), is_root_cause=True)


def _join(processes: list[BaseProcess], timeout: float | None) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    for process in processes:
        process.join(deadline and max(0, deadline - time.monotonic()))


def _rank(work: bytes, placement: Placement, environment: dict[str, str], pipe: Connection) -> None:
    os.setpgid(0, 0)
    for number in (signal.SIGTERM, signal.SIGUSR1):  # which the fork server ignores
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # our group is not the terminal's foreground
    os.environ.clear()  # inherited from the fork server, and so possibly stale
    os.environ.update(environment)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    if "OMP_NUM_THREADS" not in os.environ:  # divide the cores among the ranks
        import torch

        torch.set_num_threads(max(1, torch.get_num_threads() // placement.world_size))
    try:
        outcome = pickle.dumps(pickle.loads(work)(placement))
    except RestartableError as error:
        outcome = pickle.dumps(_RankFailure(RankError(str(error)), is_root_cause=True))
    except InputError as error:
        outcome = pickle.dumps(_RankFailure(InputError(str(error)), is_root_cause=True))
    except KeyboardInterrupt as error:
        outcome = pickle.dumps(_RankFailure(error, is_root_cause=True))
    except Exception as error:
        details = f"rank {placement.rank} failed:\n{traceback.format_exc().rstrip()}"
        report = RankError(str(error) if isinstance(error, SaveError) else details)
        outcome = pickle.dumps(_RankFailure(report, is_root_cause=not is_lost_connection(error)))
    pipe.send_bytes(outcome)


def _exit_with_launcher() -> None:
    """Kill this rank when the launcher dies, since a killed launcher cannot clean up."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.killpg(0, signal.SIGKILL)
