"""Reads the files that a run keeps coming back to, and notices when a source changes under it.

Nothing is memory-mapped. A map of a file that is cut short kills the process with SIGBUS, and a
map of a file that is rewritten shows the new contents without a sign.
"""

import bisect
import errno
import logging
import os
import resource
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from megatron_bridge.errors import InputError

T = TypeVar("T")

OUT_OF_RESOURCES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
"""Errors that are no fault of the file."""

_MOST_OPEN_FILES = 1 << 14
_ITEMS_PER_PAGE = 512
_COMPARED_WHOLE_UP_TO = 1 << 22
_PROBES, _PROBE_BYTES = 16, 1 << 12
_recently_opened: OrderedDict[Callable[[], Any], Any] = OrderedDict()
_has_warned = False
_log = logging.getLogger(__name__)


def kept_open(open_file: Callable[[], T]) -> T:
    """Call `open_file` through an LRU cache: a corpus may have more files than can stay open."""
    if (opened := _recently_opened.pop(open_file, None)) is None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(limit // 4, _MOST_OPEN_FILES) if limit > 0 else _MOST_OPEN_FILES
        while len(_recently_opened) > most:
            _recently_opened.popitem(last=False)
        opened = open_file()
    _recently_opened[open_file] = opened
    return cast(T, opened)


def let_go(open_file: Callable[[], object]) -> None:
    _recently_opened.pop(open_file, None)


class OpenFile:
    """Closes when it is freed, so one thread may evict it while another reads."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def read(self, start: int, stop: int) -> bytes:
        """Fewer bytes only if the file ends before `stop`."""
        content = os.pread(self.descriptor, stop - start, start)
        while (missing := stop - start - len(content)) and (
            more := os.pread(self.descriptor, missing, stop - missing)
        ):
            content += more
        return content


class SourceFile:
    """A user's file, which must stay as it was opened. `version` changes whenever it may have.

    New times prove nothing: `touch`, `chmod` and backups set them too. The contents decide then.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._status = status = path.stat()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        self.size = status.st_size
        self.version = [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        self._checksum: int | None = None

    def read_items(
        self, dtype: DTypeLike, offset: int, ranges: Sequence[tuple[int, int]]
    ) -> list[NDArray[Any]]:
        """Ranges of the numbers that are stored from byte `offset` on."""
        size = np.dtype(dtype).itemsize
        contents = self._read([(offset + a * size, offset + b * size) for a, b in ranges])
        return [np.frombuffer(content, dtype).copy() for content in contents]

    def array(self, dtype: DTypeLike, offset: int, length: int) -> "FileArray":
        return FileArray(lambda a, b: self._read([(offset + a, offset + b)])[0], dtype, length)

    def check(self) -> None:
        """Call this before another reader opens the file, and before using what that one read."""
        try:
            if self._checksum is None or _stamp(self.path.stat()) != _stamp(self._status):
                self._compare(self._open())
        except OSError as error:
            raise self._unreadable(error) from None

    def _read(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """A file that was deleted or replaced gives its old contents while it stays open."""
        try:
            file = kept_open(self._open)
            contents = [file.read(start, stop) for start, stop in ranges]
            # A write sets the file's times before its bytes, so this comes after the reads.
            self._compare(file)
        except OSError as error:
            raise self._unreadable(error) from None
        if sum(map(len, contents)) < sum(stop - start for start, stop in ranges):
            raise changed_under_the_job(self.path, "was cut short")
        return contents

    def _open(self) -> OpenFile:
        return OpenFile(self.path)

    def _compare(self, file: OpenFile) -> None:
        was, now = self._status, os.fstat(file.descriptor)
        if self._checksum is not None and _stamp(now) == _stamp(was):
            return
        checksum = self._sampled_checksum(file) if now.st_size == self.size else None
        if checksum is None or self._checksum not in (None, checksum):
            raise changed_under_the_job(self.path, "was changed")
        is_certain = self._checksum is not None and self.size <= _COMPARED_WHOLE_UP_TO
        if now.st_mtime_ns != was.st_mtime_ns and not is_certain:
            warn_of_new_times(self.path)
        self._status, self._checksum = now, checksum

    def _sampled_checksum(self, file: OpenFile) -> int:
        if self.size <= _COMPARED_WHOLE_UP_TO:
            return zlib.crc32(file.read(0, self.size))
        starts = (n * (self.size - _PROBE_BYTES) // (_PROBES - 1) for n in range(_PROBES))
        return zlib.crc32(b"".join(file.read(at, at + _PROBE_BYTES) for at in starts))

    def _unreadable(self, error: OSError) -> Exception:
        if error.errno in OUT_OF_RESOURCES:
            return error
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return changed_under_the_job(self.path, "was deleted or moved")
        return InputError(f"cannot read {self.path}: {error.strerror}.")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A writer can restore the mtime, but not the ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def warn_of_new_times(path: Path) -> None:
    """Once, since a `touch` usually covers a whole corpus."""
    global _has_warned
    if not _has_warned:
        _has_warned = True
        _log.warning(
            "%s has new times, as after `touch`. A partial comparison found no change, so the job "
            "goes on. If the data was edited, stop the job and put the original back.",
            path,
        )


def changed_under_the_job(path: Path | str, how: str) -> InputError:
    return InputError(
        f"{path} {how} while this job was using it. Put the original back and start again, "
        "and write new data to another path."
    )


class FileArray:
    """A row of numbers that `read(start, stop)` fetches as bytes. Slices are copies."""

    def __init__(self, read: Callable[[int, int], bytes], dtype: DTypeLike, length: int) -> None:
        self._read, self._dtype, self._length = read, np.dtype(dtype), length
        self._firsts: NDArray[Any] | None = None
        self._last_page = -1, np.empty(0, dtype)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, items: slice) -> NDArray[Any]:
        start, stop, _ = items.indices(self._length)
        size = self._dtype.itemsize
        content = self._read(start * size, stop * size) if start < stop else b""
        return np.frombuffer(content, self._dtype).copy()

    def item(self, index: int) -> int:
        return int(self[index : index + 1][0])

    def searchsorted(self, value: int, side: Literal["left", "right"] = "left") -> int:
        """Each page's first number is remembered once seen, so a search soon reads one page."""
        search = bisect.bisect_left if side == "left" else bisect.bisect_right
        number = search(range(1, -(-self._length // _ITEMS_PER_PAGE)), value, key=self._first_of)
        start = number * _ITEMS_PER_PAGE
        last, page = self._last_page
        if last != number:
            page = self[start : start + _ITEMS_PER_PAGE]
            self._last_page = number, page
        return start + int(page.searchsorted(value, side))

    def _first_of(self, page: int) -> int:
        if self._firsts is None:
            self._firsts = np.zeros(self._length // _ITEMS_PER_PAGE + 1, self._dtype)
        if not (first := self._firsts.item(page)):
            first = self._firsts[page] = self.item(page * _ITEMS_PER_PAGE)
        return int(first)
