"""A run's `signals/`, in a folder or an object store, through which a command steers its job.

The command writes `ID.json`. Whoever first creates `ID.answer` decides: the job, which takes or
refuses the signal, or the command, which withdraws it. So a signal is acted on once or never.
"""

import os
import re
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import make_subfolder
from megatron_bridge.storage.locations import Location
from megatron_bridge.storage.object_store import ObjectStore
from megatron_bridge.storage.scratch import scratch_beside

Action = Literal["save", "evaluate", "stop"]

_FOLDER = "signals"
_SIGNAL = re.compile(r"(\d+-[0-9a-f]+)\.json")
_FOLDER_POLL_SECONDS, _STORE_POLL_SECONDS = 0.5, 3.0
_STORE_PATIENCE_SECONDS = 20.0


@dataclass(frozen=True)
class Signal:
    action: Action
    tag: str | None = None


class _LocalFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> tuple[list[str], list[str]]:
        with suppress(FileNotFoundError):
            if not self._folder.is_symlink():
                return os.listdir(self._folder), []
        return [], []

    def read(self, key: str) -> bytes:
        if not (path := self._folder / key).is_file():
            raise FileNotFoundError(path)
        return path.read_bytes()

    def write(self, key: str, content: bytes) -> None:
        with scratch_beside(make_subfolder(self._folder) / key) as partial:
            partial.write_bytes(content)
            partial.replace(self._folder / key)

    def create(self, key: str, content: bytes) -> bool:
        with suppress(FileExistsError), (self._folder / key).open("xb") as file:
            file.write(content)
        return self.read(key) == content

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)


class Mailbox:
    """`interval` is how often a job looks into it, in seconds."""

    def __init__(self, run: Location) -> None:
        self.run = run
        self._files: _LocalFiles | ObjectStore
        if isinstance(run, Path):
            self._files, self.interval = _LocalFiles(run / _FOLDER), _FOLDER_POLL_SECONDS
        else:
            self._files = ObjectStore(f"{run}/{_FOLDER}", _STORE_PATIENCE_SECONDS)
            self.interval = _STORE_POLL_SECONDS

    def waiting(self) -> list[str]:
        """The ids of the signals, oldest first."""
        return sorted(found[1] for found in map(_SIGNAL.fullmatch, self._files.names()[0]) if found)

    def read(self, id_: str) -> Signal | None:
        """None if it is gone, or is not one that this version knows."""
        with suppress(FileNotFoundError):
            content = self._files.read(f"{id_}.json")
            with suppress(ValueError):
                return TypeAdapter(Signal).validate_json(content)
        return None

    def answer(self, id_: str, job: str, refusal: str) -> bool:
        """Returns False if the signal was withdrawn, or another job has answered it."""
        return self._files.create(f"{id_}.answer", f"{job}\n{refusal}".encode())

    def send(self, signal: Signal, timeout: float) -> None:
        """Returns once a job has taken the signal. If it raises `InputError`, none ever will."""
        id_ = f"{time.time_ns()}-{secrets.token_hex(4)}"
        self._files.write(f"{id_}.json", TypeAdapter(Signal).dump_json(signal))
        deadline = time.monotonic() + timeout
        try:
            while not (answer := self._answer_to(id_)) and time.monotonic() < deadline:
                time.sleep(self.interval / 10)
        finally:  # also after Ctrl-C
            is_withdrawn = self.answer(id_, "withdrawn", "")
            self._files.delete([f"{id_}.json"])
        if is_withdrawn:  # the answer stays, for a job that has read the signal already
            raise InputError(
                f"no job of {self.run} took the signal within {timeout:g} s, so it is withdrawn. "
                "The job may have been killed, or its `signals` hook is off."
            )
        refusal = (answer or self._answer_to(id_)).partition("\n")[2]
        self._files.delete([f"{id_}.answer"])
        if refusal:
            raise InputError(f"the job refused the signal: {refusal}")

    def _answer_to(self, id_: str) -> str:
        with suppress(FileNotFoundError):
            return self._files.read(f"{id_}.answer").decode(errors="replace")
        return ""
