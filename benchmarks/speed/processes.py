"""Starts a process for each contender (a trainer being timed), and tells it when to step."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

from protocol import CHECKED_STEPS

CHECKOUT = Path(__file__).resolve().parents[2]
SLOW_IMPORTS = (
    "megatron_bridge.training.lifecycle",
    "torch._inductor.compile_fx",
    "with_megatron",
    "with_transformers",
    "transformers.modeling_utils",
)


class ContenderFailed(Exception):
    pass


class Contender:
    """A process that imports the package from `checkout`. Each step times out after `limit`."""

    def __init__(self, checkout, limit, early_imports=()):
        self._limit = limit
        self._pipe, theirs = multiprocessing.Pipe()
        script = Path(__file__).with_name("contender.py")
        descriptor = theirs.fileno()
        paths = [str(checkout)]
        if inherited := os.environ.get("PYTHONPATH"):
            paths.append(inherited)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, script, str(descriptor), *early_imports],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )

    def begin(self, job):
        """Takes the checked steps, and returns them."""
        self._pause = 0.25 if job.device == "cpu" else 0  # lets the rival's threads go idle
        return [self._ask(job), *(self.step() for _ in range(CHECKED_STEPS - 1))]

    def step(self):
        time.sleep(self._pause)
        return self._ask(None)

    def _ask(self, message):
        try:
            self._pipe.send(message)
            if not self._pipe.poll(self._limit):
                raise ContenderFailed(f"a step took more than {self._limit} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise ContenderFailed(f"its process ended with status {self._process.wait()}") from None
        if isinstance(answer, str):
            raise ContenderFailed(answer)
        return answer

    def close(self):
        self._pipe.close()
        self._process.kill()
        self._process.wait()


class ContenderPool:
    """Starts `spares` processes in advance, since imports take as long as a whole run on a GPU."""

    def __init__(self, spares, limit):
        self._limit = limit
        self._spares = deque(Contender(CHECKOUT, limit, SLOW_IMPORTS) for _ in range(spares))

    def start(self, checkout):
        if checkout != CHECKOUT or not self._spares:
            return Contender(checkout, self._limit)
        self._spares.append(Contender(CHECKOUT, self._limit, SLOW_IMPORTS))
        return self._spares.popleft()

    def close(self):
        for spare in self._spares:
            spare.close()
