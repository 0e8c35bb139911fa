"""Real jobs in the background, for tests that signal or kill them."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

ROOT = Path(__file__).parent.parent
TRAIN = [sys.executable, "-m", "megatron_bridge", "train"]

# Slows each step down until a file appears, so that a test has all the time it needs to strike.
PACE = """
import time
from megatron_bridge import Hook

class Pace(Hook):
    def on_step_start(self, event):
        if not (event.run.directory.parent / "hurry").exists():
            time.sleep(0.3)
"""


def paced(workspace):
    return f"hooks.pace.type={workspace.write('pace.py', PACE)}:Pace"


def environment(**variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return (
        os.environ
        | {"PATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        | variables
    )


def reserved_port():
    """A port for a server of ours, which refuses connections while that server is down.

    It stays bound until the tests end. Once released, it could go to another test's ranks.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def steps_done(run_dir):
    file = run_dir / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def state_of(run_dir):
    file = run_dir / "status.json"
    return json.loads(file.read_text())["state"] if file.exists() else None


class Job:
    """A command and all that it starts, which carry a mark in their environment."""

    def __init__(self, arguments, cwd, **variables):
        self._mark = uuid.uuid4().hex
        self._log = cwd / f"{self._mark}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=cwd,
                env=environment(JOB_MARK=self._mark, **variables),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.output)

    @property
    def output(self):
        return self._log.read_text()

    def pids(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [int(entry.parent.name)] * (self._mark.encode() in entry.read_bytes())
        return found

    def send_to_all(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        self.send_to_all(signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def wait(self, seconds=200):
        """The exit status, once nothing is left running."""
        status = self.process.wait(seconds)
        wait_until(lambda: not self.pids(), seconds=20)
        return status
