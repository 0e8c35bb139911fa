"""Finds, builds and repairs the cache's entries. Ranks that need an entry share the work."""

import errno
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_bridge.data.cache import folders
from megatron_bridge.data.cache.checksums import (
    INDEX,
    DamagedEntry,
    EntryFiles,
    Index,
    read_index,
    write_index,
)
from megatron_bridge.data.files import OUT_OF_RESOURCES, FileArray
from megatron_bridge.errors import InputError, RestartableError

FORMAT = 1

# An entry up to this size is quick to read whole, and to rebuild while the other ranks wait.
_SMALL_BYTES = 1 << 26
_log = logging.getLogger(__name__)

Fill = Callable[[Path], dict[str, Any]]


class CacheWriteError(InputError):
    """The cache's folder is at fault, not a source."""


@dataclass(frozen=True)
class CacheJob:
    identity: Any
    """JSON values that change whenever the result could. They name the entry's folder."""
    fill: Fill
    """Writes the entry's files into a folder, and returns the metadata for its index.json."""
    refill: Fill | None
    """Does the same in a way that is safe on a thread beside training, if there is one."""
    looks_whole: Callable[[EntryFiles], bool]
    """The best test of an entry that was written without checksums."""
    basis: str = ""
    """A digest of the data that it is derived from, where `identity` has only its place."""

    @property
    def name(self) -> str:
        return hashlib.sha256(json.dumps([FORMAT, self.identity]).encode()).hexdigest()[:32]

    @property
    def key(self) -> str:
        return self.name + self.basis


class CacheEntry:
    """Gives only what was written: a read that meets damage rebuilds the entry, or raises."""

    def __init__(self, cache: "Cache", job: CacheJob, index: Index) -> None:
        self._cache, self._job = cache, job
        self.folder, self.metadata = cache.folder / job.name, index
        self._files = EntryFiles(self.folder, index)

    def array(self, name: str, dtype: str) -> FileArray:
        length = len(self._files.array(name, dtype))
        return FileArray(functools.partial(self._read, name), dtype, length)

    def crc(self, name: str) -> int:
        return self._files.crc(name)

    def check(self) -> None:
        """Read all of the entry, and rebuild it if it is damaged."""
        files = EntryFiles(self.folder, self.metadata)
        if not _is_whole(files, self._job):
            self._files = self._cache.repair(self._job, files, self.folder)

    def _read(self, name: str, start: int, stop: int) -> bytes:
        with suppress(DamagedEntry):
            return self._files.read(name, start, stop)
        self._files = EntryFiles(self.folder, self.metadata)  # another process may have repaired it
        try:
            return self._files.read(name, start, stop)
        except DamagedEntry as damage:
            self._files = self._cache.repair(self._job, self._files, *damage.args)
        try:
            return self._files.read(name, start, stop)
        except DamagedEntry as damage:
            raise CacheWriteError(
                f"the token cache is damaged again at {damage}, just after it was rebuilt. "
                "Check that disk, or set data.cache_dir to another."
            ) from None


class Cache:
    def __init__(self, folder: Path | None) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = folder or home / "megatron-hooks"
        self._opened: dict[str, CacheEntry] = {}
        self._is_preparing = False

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Nothing trains in this context, so a repair may fork and may take its time."""
        folders.remove_abandoned(self.folder)
        self._is_preparing = True
        try:
            yield
        finally:
            self._is_preparing = False

    def entries(self, jobs: Sequence[CacheJob]) -> list[CacheEntry]:
        """A rank first does the jobs that no other has begun, and then waits for the rest."""
        for wait in (False, True):
            for job in jobs:
                if job.key not in self._opened:
                    with suppress(folders.Busy):
                        index = self._find(job) or self._make(job, wait)
                        self._opened[job.key] = CacheEntry(self, job, index)
        return [self._opened[job.key] for job in jobs]

    def peek(self, job: CacheJob) -> Index | None:
        """The entry's index, if it is there. Nothing is built or verified."""
        return read_index(self.folder / job.name, job.key)

    def check(self) -> None:
        """Read all of every entry that was opened, and rebuild the damaged ones."""
        with self.preparing():
            for entry in self._opened.values():
                entry.check()

    def repair(self, job: CacheJob, files: EntryFiles, damaged: Path) -> EntryFiles:
        """The entry's files, whole and with the contents that they were opened with."""
        found = f"the token cache is damaged at {damaged}"
        fill = job.refill if files.size <= _SMALL_BYTES else None
        if not (fill := job.fill if self._is_preparing else fill):
            self._discard(files.folder, found)
            raise RestartableError(
                f"{found}. Nothing was trained on it. Start again, which rebuilds that entry."
            )
        with folders.locked(files.folder, wait=True):
            if _is_whole(fresh := EntryFiles(files.folder, files.index), job):
                return fresh
            _log.warning("The token cache is damaged at %s. Rebuilding that entry.", damaged)
            try:
                index = self._build(job, fill, replace=True)
            except InputError as error:
                self._discard(files.folder, found)
                raise type(error)(f"{found}, and cannot be rebuilt: {error}") from None
        if not files.index.items() <= index.items():
            raise InputError(
                f"{found}. It was rebuilt, but its source did not give the same as before. "
                "Start again."
            )
        return EntryFiles(files.folder, index)

    def _find(self, job: CacheJob) -> Index | None:
        """The entry's index, if it has checksums and no damage that a start looks for."""
        if not (index := self.peek(job)):
            return None
        files = EntryFiles(self.folder / job.name, index)
        # Damage that is met mid-run would stop the run, so it is sought now where that is cheap.
        reads_all = job.refill is None and files.size <= _SMALL_BYTES
        return index if files.has_checksums and (not reads_all or _is_whole(files, job)) else None

    def _make(self, job: CacheJob, wait: bool) -> Index:
        place = self.folder / job.name
        with folders.locked(place, wait):
            was_there = place.exists()
            if index := self._find(job) or self._add_checksums(job):
                return index
            if was_there:
                _log.warning("The token cache is damaged at %s. Rebuilding that entry.", place)
            return self._build(job, job.fill)

    def _add_checksums(self, job: CacheJob) -> Index | None:
        """For an entry of the first release, which is read once and stays where it is."""
        place = self.folder / job.name
        index = read_index(place, job.key)
        if not index or (files := EntryFiles(place, index)).has_checksums:
            return None
        if os.access(place, os.W_OK):
            with suppress(OSError), folders.scratch_folder(place) as scratch:
                if not _is_whole(files, job):
                    return None
                checked = write_index(place, index, job.key, scratch)
                folders.replace_files(scratch, place)
                return checked
        if files.size <= _SMALL_BYTES:
            return index if _is_whole(files, job) else None
        _log.warning(
            "%s has no checksums, and they cannot be written there, so damage would go unnoticed. "
            "Run megatron-hooks prepare once as a user who can write to it.",
            place,
        )
        return index

    def _build(self, job: CacheJob, fill: Fill, replace: bool = False) -> Index:
        """Without `replace`, a whole entry that another node has committed meanwhile is used."""
        place = self.folder / job.name
        with self.writing(), folders.scratch_folder(place) as scratch:
            metadata = {"format": FORMAT} | fill(scratch)
            metadata["sizes"] = {path.name: path.stat().st_size for path in scratch.iterdir()}
            index = write_index(scratch, metadata, job.key, scratch)
            if not folders.commit(scratch, place):
                if not replace and (theirs := self._find(job)):
                    return theirs
                folders.replace_files(scratch, place)
            return index

    def _discard(self, place: Path, found: str) -> None:
        """Without its index an entry is rebuilt, while the jobs that have it open read on."""
        try:
            (place / INDEX).unlink(missing_ok=True)
        except OSError as error:
            raise CacheWriteError(
                f"{found}, and cannot be repaired ({error.strerror}). "
                f"Delete {place}, or set data.cache_dir."
            ) from None

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise CacheWriteError(
                    f"the disk of the token cache in {self.folder} is full ({error.strerror}). "
                    "Free some space, or set data.cache_dir. The finished entries are kept."
                ) from None
            raise CacheWriteError(
                f"cannot write the token cache in {self.folder} ({error}). Set data.cache_dir."
            ) from None


def _is_whole(files: EntryFiles, job: CacheJob) -> bool:
    with suppress(DamagedEntry):
        if files.has_checksums:
            files.verify()
            return True
        with suppress(KeyError):  # a name in the index is damaged
            return job.looks_whole(files)
    return False
