"""Reads byte ranges of a checkpoint's files against their checksums, and creates those files."""

import functools
import io
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter

from megatron_bridge.checkpoint.manifest import Damaged, unreadable
from megatron_bridge.storage.durable import create_synced
from megatron_bridge.storage.locations import Location, RemotePath, read_range

_BLOCK = 64 << 20

T = TypeVar("T")
_adapters: dict[Any, TypeAdapter[Any]] = {}


class StoredFile:
    """No stored length is trusted with more than a block of memory before its checksum holds."""

    def __init__(self, name: str, size: int, read: Callable[[int, int], bytearray]) -> None:
        """`read` takes a start and a length, and returns fewer bytes if the file ends early."""
        self.name, self.size, self._read = name, size, read

    def read(self, start: int, length: int, crc32: int, what: str = "") -> bytearray:
        """`what` names the contents in a message."""
        if length > _BLOCK:
            self.check(start, length, crc32, what)
        content = self.read_unchecked(start, length)
        self._compare(zlib.crc32(content), crc32, what)
        return content

    def check(self, start: int, length: int, crc32: int, what: str = "") -> None:
        self._compare(self.checksum(start, length), crc32, what)

    def checksum(self, start: int, length: int) -> int:
        self._require(start + length)
        found = 0
        for at in range(start, start + length, _BLOCK):
            found = zlib.crc32(self.read_unchecked(at, min(_BLOCK, start + length - at)), found)
        return found

    def read_unchecked(self, start: int, length: int) -> bytearray:
        self._require(start + length)
        if len(content := self._read(start, length)) < length:
            raise Damaged(f"{self.name} is cut short")
        return content

    def _require(self, size: int) -> None:
        if size > self.size:
            raise Damaged(f"{self.name} is cut short")

    def _compare(self, found: int, expected: int, what: str) -> None:
        if found != expected:
            where = f" in {self.name}" if what else ""
            raise Damaged(f"{what or self.name} fails its checksum{where}")


@contextmanager
def open_stored(path: Location) -> Iterator[StoredFile]:
    """Unbuffered, since a parallel file system's buffer is megabytes, and many reads are tiny."""
    try:
        if isinstance(path, RemotePath):
            yield StoredFile(path.name, path.stat().st_size, functools.partial(read_range, path))
            return
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would block
            raise Damaged(f"{path.name} cannot be read (it is not a file)")
        with path.open("rb", buffering=0) as file:
            yield StoredFile(path.name, status.st_size, functools.partial(_read_range, file))
    except OSError as error:
        raise unreadable(path, error) from None


def for_small_reads(path: Location) -> Callable[[], AbstractContextManager[StoredFile]]:
    """Opens a file again and again. A store is asked for all of it, once: it limits requests."""
    if isinstance(path, Path):
        return functools.partial(open_stored, path)
    with open_stored(path) as remote:
        blocks = range(0, remote.size, _BLOCK)
        content = b"".join(
            remote.read_unchecked(at, min(_BLOCK, remote.size - at)) for at in blocks
        )
    file = StoredFile(path.name, len(content), lambda at, n: bytearray(content[at : at + n]))
    return lambda: nullcontext(file)


def _read_range(file: io.FileIO, start: int, length: int) -> bytearray:
    content = bytearray(length)
    rest = memoryview(content)
    file.seek(start)
    while rest and (count := file.readinto(rest)):
        rest = rest[count:]
    return content[: -len(rest)] if rest else content


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Replaces whatever has that name, and never writes through a link. Fsynced on exit."""
    if path.parent.is_symlink():
        raise OSError(f"{path.parent} is a symbolic link. Remove it.")
    with create_synced(path) as file:
        yield file


def parse(kind: type[T], content: bytes | bytearray, name: str) -> T:
    try:
        return adapter(kind).validate_json(content)
    except ValueError:
        raise Damaged(f"{name} is not readable") from None


def adapter(kind: type[T]) -> TypeAdapter[T]:
    if kind not in _adapters:  # building one takes longer than most parses
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]
