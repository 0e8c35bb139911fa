"""The on-disk cache of tokens and packed samples. Ranks that need an entry build it only once."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from megatron_bridge.errors import InputError

FORMAT = 1

_INDEX = "index.json"


@dataclass(frozen=True)
class CacheJob:
    identity: Any
    """JSON values that change whenever the result could."""
    fill: Callable[[Path], dict[str, Any]]
    """Writes the entry's files into a folder, and returns the metadata for its index.json."""


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    metadata: dict[str, Any]

    def map(self, name: str, dtype: str) -> NDArray[Any]:
        return np.asarray(np.memmap(self.folder / name, dtype, mode="r"))


class Cache:
    def __init__(self, folder: Path | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = folder or home / "megatron-hooks"

    def entries(self, jobs: Sequence[CacheJob]) -> list[CacheEntry]:
        """A rank first does the jobs that no other has begun, and then waits for the rest."""
        found = [_open(self._place(job)) for job in jobs]
        for timeout in (0, -1):  # first without waiting for a lock, then waiting as long as needed
            for index, job in enumerate(jobs):
                with suppress(Timeout):
                    found[index] = found[index] or self._make(job, timeout)
        return [entry for entry in found if entry is not None]

    def _place(self, job: CacheJob) -> Path:
        identity = json.dumps([FORMAT, job.identity]).encode()
        return self.folder / hashlib.sha256(identity).hexdigest()[:32]

    def _make(self, job: CacheJob, timeout: float) -> CacheEntry:
        place = self._place(job)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(place.with_suffix(".lock"), timeout=timeout):
                return _open(place) or _write(place, job)
        except Timeout:
            raise
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EMFILE, errno.ENOMEM):  # not the folder's fault
                raise
            raise InputError(
                f"cannot write the token cache in {self.folder} ({error}). Set data.cache_dir."
            ) from None


def _open(place: Path) -> CacheEntry | None:
    """None if the entry is absent or damaged."""
    with suppress(OSError, ValueError, KeyError):
        metadata = json.loads((place / _INDEX).read_text())
        if all((place / name).stat().st_size == size for name, size in metadata["sizes"].items()):
            return CacheEntry(place, metadata)
    return None


def _write(place: Path, job: CacheJob) -> CacheEntry:
    partial = place.with_suffix(".partial")
    for left_over in (place, partial):
        shutil.rmtree(left_over, ignore_errors=True)
    try:
        partial.mkdir()
        metadata = {"format": FORMAT} | job.fill(partial)
        metadata["sizes"] = {path.name: path.stat().st_size for path in partial.iterdir()}
        (partial / _INDEX).write_text(json.dumps(metadata))
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file.fileno())
        partial.rename(place)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return CacheEntry(place, metadata)
