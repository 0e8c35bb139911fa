"""A run folder's status.json, recipe.yaml, failure reports, metrics and rollbacks."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.home import Checkpoints, LocalCheckpoints
from megatron_bridge.checkpoint.manifest import Parent
from megatron_bridge.checkpoint.ownership import LOCK, MARK, Ownership
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.secrets import masked
from megatron_bridge.core.progress import Rollback
from megatron_bridge.core.run import Ranks, State
from megatron_bridge.errors import LOST_CONNECTION, InputError, is_disk_full
from megatron_bridge.storage.durable import write_durably
from megatron_bridge.storage.json_files import parse_json, read_json
from megatron_bridge.storage.links import make_subfolder
from megatron_bridge.storage.locations import Location
from megatron_bridge.storage.object_store import suppress_unless_outage
from megatron_bridge.storage.scratch import scratch_beside

STATUS, ROLLBACKS, _PARENT = "status.json", "rollbacks.json", "parent.json"
_DAMAGE = OSError, ValueError, TypeError


def folder_problems(recipe: Recipe) -> Iterator[str]:
    folder = recipe.run_dir
    places = folder / "checkpoints", folder, *folder.parents
    nearest = next(path for path in places if os.path.lexists(path))
    if not nearest.exists():
        yield f"run_dir: {nearest} is a link that leads nowhere. Mount what it points to."
    elif not nearest.is_dir():
        yield f"run_dir: {nearest} is a file, not a folder. Choose another run_dir."
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield f"run_dir: you may not write in {nearest}. Choose another run_dir."
    elif (folder / "recipe.yaml").exists() and not _has_held_a_run(folder):
        yield f"run_dir: the run would overwrite {folder / 'recipe.yaml'}. Choose another run_dir."
    elif (url := listing.remote_dir_of(folder)) and url != str(recipe.remote_dir):
        yield (
            f"run_dir: {folder} is the scratch folder of the run in {url}. "
            "Set remote_dir to that, or choose another run_dir."
        )
    elif recipe.remote_dir and not url and (listing.committed(folder) or _has_records(folder)):
        yield (
            f"run_dir: {folder} holds a local run, which remote_dir would leave behind. Choose "
            "another run_dir. To go on with that run, first copy its folder to remote_dir."
        )


def _has_records(folder: Path) -> bool:
    """A status alone is no sign: each node of a remote run gets one."""
    return (folder / "recipe.yaml").exists()


def _has_held_a_run(folder: Path) -> bool:
    traces = folder / STATUS, folder / "history.jsonl", folder / listing.HOME
    return any(map(Path.exists, traces)) or bool(listing.committed(folder))


def read_status(folder: Location) -> dict[str, Any]:
    """Empty, unless it has a state and a step. It only reports: no resume depends on it."""
    with suppress_unless_outage(*_DAMAGE):
        if (folder / STATUS).is_file():
            match status := read_json(folder / STATUS):
                case {"state": str(), "step": int()}:
                    return dict(status)
    return {}


def status_text(state: State, step: int, reason: str) -> str:
    return json.dumps({"state": state, "step": step, "reason": masked(reason)}, indent=2) + "\n"


def note_lost_rank(folder: Path, reason: str) -> None:
    """Record a failure from the launcher, since a rank that was killed could not record it."""
    status = read_status(folder)
    if status.get("state") == "running" or status.get("reason") == LOST_CONNECTION:
        with suppress(OSError), closing(RunFolder(folder)) as run:
            if run.ownership.lock() is None:
                run.has_begun = True
                run.write_status("failed", status["step"], reason)


class RunFolder:
    """Nothing here writes to a folder that has stopped being this job's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.home: Location = path
        """Where the checkpoints are."""
        self.checkpoints: Checkpoints = LocalCheckpoints(path)
        self.ownership = Ownership(path)
        self.has_begun = False
        self._created: list[Path] = []
        self._is_claimed = False

    def claim(self) -> str | None:
        """On the main rank: create and lock the folder, or return who holds the lock."""
        self._created = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        if holder := self.ownership.lock():
            self._created = []
            return holder
        self.ownership.write_mark()
        self._is_claimed = True
        return None

    def begin(self, recipe_file: str, step: int) -> None:
        self.has_begun = True
        if self._is_claimed:
            self.write_status("running", step, "")
            self._write("recipe.yaml", recipe_file)

    def write_status(self, state: State, step: int, reason: str) -> None:
        if self.has_begun:
            self._write_status(state, step, reason)

    def end(self, state: State, step: int, reason: str, ranks: Ranks) -> None:
        """On every rank."""
        if ranks.is_main:
            self.write_status(state, step, reason)

    def record_failure(self, job: str, step: int, reason: str, details: str) -> bool:
        """From any rank. Returns whether this is the job's first failure, the one to report."""
        if self.ownership.is_lost():
            return self._is_claimed or reason != LOST_CONNECTION
        earlier = read_status(self.path)
        try:
            with (make_subfolder(self.path / "failures") / f"{job}.txt").open("xb") as file:
                file.write(masked(details).encode(errors="backslashreplace"))
        except FileExistsError:
            return False
        except OSError:  # on a full disk, only the status tells whether another rank came first
            if self.has_begun and reason == LOST_CONNECTION and earlier.get("state") == "failed":
                return False
        with suppress(OSError):
            if self.has_begun:
                self._write_status("failed", step, reason)
            elif earlier and earlier["state"] != "finished":
                self._write_status("failed", earlier["step"], reason)
        return True

    def is_first_on_this_node(self, job: str) -> bool:
        """Whether this rank is the one to print why the job was aborted. Each node has a log."""
        if self.ownership.is_lost():
            return True
        try:
            folder = make_subfolder(make_subfolder(self.path / "failures") / job)
            (folder / f"printed_on_{socket.gethostname()}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def write_rollbacks(self, rollbacks: list[Rollback]) -> None:
        self.ownership.check()
        if rollbacks:
            content = TypeAdapter(list[Rollback]).dump_json(rollbacks, indent=2)
            write_durably(self.path / ROLLBACKS, content)
        else:
            (self.path / ROLLBACKS).unlink(missing_ok=True)

    def write_parent(self, parent: Parent | None) -> None:
        self.ownership.check()
        if parent is not None:
            self._write(_PARENT, parent.model_dump_json(indent=2) + "\n")
        else:
            (self.path / _PARENT).unlink(missing_ok=True)

    def keep(self, folder: Path, moved: Callable[[], None]) -> Location | str:
        """Make an export outlast the job, and say where it is. Calls `moved` as it goes."""
        return folder

    def close(self) -> None:
        """A run that never began leaves nothing behind."""
        if self._created and not self.has_begun and not self.ownership.is_lost():
            with suppress(OSError):
                for name in LOCK, MARK:
                    (self.path / name).unlink(missing_ok=True)
                for folder in self._created:
                    folder.rmdir()
        self.ownership.release()

    def _write_status(self, state: State, step: int, reason: str) -> None:
        text = status_text(state, step, reason)
        try:
            self._write(STATUS, text)
        except OSError as error:
            path = self.path / STATUS
            is_plain = path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1
            if not (is_disk_full(error) and is_plain):
                raise
            with path.open("r+") as file:  # not atomic, but it needs no new block
                file.write(text)
                file.truncate()

    def _write(self, name: str, text: str) -> None:
        self.ownership.check()
        with scratch_beside(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            partial.replace(self.path / name)


def read_metrics(directory: Location) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, up to the first incomplete one."""
    lines = []
    with suppress_unless_outage(*_DAMAGE), (directory / "metrics.jsonl").open("rb") as file:
        for line in file:
            lines.append(dict(parse_json(line)))
    return lines


def read_rollbacks(directory: Location) -> list[Rollback]:
    path = directory / ROLLBACKS
    content = path.read_bytes() if path.is_file() else b"[]"
    try:
        return TypeAdapter(list[Rollback]).validate_json(content)
    except ValueError:
        raise InputError(f"{path} is damaged. Resuming the run writes it anew.") from None


def read_parent(directory: Location) -> Parent | None:
    """None unless the run is a branch."""
    path = directory / _PARENT
    with suppress_unless_outage(*_DAMAGE):
        return Parent.model_validate(read_json(path)) if path.is_file() else None
    raise InputError(f"{path} is damaged. Resuming the run writes it anew.")
