"""A run folder's lock, status.json, recipe.yaml, failure reports, metrics and rollbacks."""

import errno
import fcntl
import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TextIO

from pydantic import TypeAdapter

from megatron_bridge.core.progress import Rollback
from megatron_bridge.core.run import State
from megatron_bridge.errors import LOST_CONNECTION, InputError

ROLLBACKS = "rollbacks.json"

_log = logging.getLogger(__name__)


def folder_problems(folder: Path) -> Iterator[str]:
    places = folder / "checkpoints", folder, *folder.parents
    nearest = next(path for path in places if os.path.lexists(path))
    if not nearest.exists():
        yield f"run_dir: {nearest} is a link that leads nowhere. Mount what it points to."
    elif not nearest.is_dir():
        yield f"run_dir: {nearest} is a file, not a folder. Choose another run_dir."
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield f"run_dir: you may not write in {nearest}. Choose another run_dir."
    elif (folder / "recipe.yaml").exists() and not (folder / "status.json").exists():
        yield f"run_dir: the run would overwrite {folder / 'recipe.yaml'}. Choose another run_dir."


def read_status(folder: Path) -> dict[str, Any]:
    """Empty if there is none."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "status.json").read_bytes()))
    return {}


def note_lost_rank(folder: Path, reason: str) -> None:
    """Record a failure from the launcher, since a rank that was killed could not record it."""
    status = read_status(folder)
    if status.get("state") == "running" or status.get("reason") == LOST_CONNECTION:
        with closing(RunFolder(folder)) as run:
            if run.claim() is None:
                run.write("status.json", _status_text("failed", status["step"], reason))


def _status_text(state: State, step: int, reason: str) -> str:
    return json.dumps({"state": state, "step": step, "reason": reason}, indent=2) + "\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._created: list[Path] = []
        self._lock: TextIO | None = None
        self.has_begun = False

    def claim(self) -> str | None:
        """On the main rank: create and lock the folder, or return who holds the lock.

        The system frees the lock when its process ends, however that happens.
        """
        self._created = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = (self.path / ".lock").open("a+", encoding="utf-8")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                with lock:
                    lock.seek(0)
                    return lock.read().strip() or "another process"
            _log.warning("%s cannot be locked (%s). Start no second job in it.", self.path, error)
        self._lock = lock
        lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=lock, flush=True)
        return None

    def begin(self, recipe_file: str, step: int) -> None:
        self.has_begun = True
        if self._lock is not None:
            self.write_status("running", step, "")
            self.write("recipe.yaml", recipe_file)

    def write_status(self, state: State, step: int, reason: str) -> None:
        if self.has_begun:
            self.write("status.json", _status_text(state, step, reason))

    def record_failure(self, job: str, step: int, reason: str, details: str) -> bool:
        """From any rank. Returns whether this is the job's first failure, the one to report."""
        with suppress(OSError):
            (self.path / "failures").mkdir(exist_ok=True)
            try:
                with (self.path / "failures" / f"{job}.txt").open("xb") as file:
                    file.write(details.encode(errors="backslashreplace"))
            except FileExistsError:
                return False
        with suppress(OSError):
            if self.has_begun:
                self.write_status("failed", step, reason)
            elif (earlier := read_status(self.path)) and earlier.get("state") != "finished":
                self.write("status.json", _status_text("failed", earlier.get("step", 0), reason))
        return True

    def close(self) -> None:
        """A run that never began leaves nothing behind."""
        if self._lock is None:
            return
        if self._created and not self.has_begun:
            with suppress(OSError):
                (self.path / ".lock").unlink()
                for folder in self._created:
                    folder.rmdir()
        self._lock.close()

    def write(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.{socket.gethostname()}.{os.getpid()}"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(self.path / name)


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, up to the first incomplete one."""
    lines = []
    with suppress(OSError, ValueError), (directory / "metrics.jsonl").open("rb") as file:
        for line in file:
            lines.append(json.loads(line))
    return lines


def format_rollbacks(rollbacks: list[Rollback]) -> bytes:
    return TypeAdapter(list[Rollback]).dump_json(rollbacks, indent=2)


def parse_rollbacks(path: Path, content: bytes | None) -> list[Rollback]:
    try:
        return TypeAdapter(list[Rollback]).validate_json(content or "[]")
    except ValueError:
        raise InputError(
            f"{path} is damaged. Delete it to use the checkpoint's own record."
        ) from None
