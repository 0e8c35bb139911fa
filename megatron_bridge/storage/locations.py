"""`Location`: a local path, or a path in an object store that is read with the same methods."""

import errno
import fnmatch
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

from megatron_bridge.storage import journal
from megatron_bridge.storage.journal import CHECKPOINTS, Entry
from megatron_bridge.storage.object_store import ObjectStore
from megatron_bridge.storage.urls import is_url, store_url

_CHECKPOINT = re.compile(rf"(.+://.+?)/({CHECKPOINTS}/step_\d+[^/]*)")


class RemoteFolder:
    """The objects under a URL. If they are a run, its journal is read once, at the first use."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._store: ObjectStore | None = None
        self._entry: Entry | Literal["unread"] | None = "unread"
        self._sizes: dict[str, int] = {}

    @property
    def store(self) -> ObjectStore:
        self._store = self._store or ObjectStore(self.url)
        return self._store

    @property
    def entry(self) -> Entry | None:
        """None for objects that no job has written, such as the copy of a local run."""
        if self._entry == "unread":
            self._entry = journal.newest_entry(self.store)
        return self._entry

    @entry.setter
    def entry(self, entry: Entry) -> None:
        self._entry = entry

    def key_of(self, parts: tuple[str, ...]) -> str | None:
        """None if the journal knows that nothing has this path."""
        if (entry := self.entry) is None:
            return "/".join(parts)
        if parts[:1] != (CHECKPOINTS,):
            return "/".join(filter(None, (entry.files, *parts)))
        for end in range(len(parts), 1, -1):
            if key := entry.checkpoints.get("/".join(parts[1:end])):
                return "/".join((key, *parts[end:]))
        return None

    def size_of(self, key: str) -> int:
        if key not in self._sizes:
            self._sizes[key] = self.store.describe(key).size
        return self._sizes[key]

    def names_in(self, parts: tuple[str, ...]) -> list[str]:
        key = self.key_of(parts)
        names = set() if key is None else {n for each in self.store.names(key) for n in each}
        for path in self.entry.checkpoints if self.entry else ():
            listed = (CHECKPOINTS, *path.split("/"))
            if listed[: len(parts)] == parts:
                names.update(listed[len(parts) :][:1])
        return sorted(names)


@dataclass(frozen=True, eq=False, repr=False)
class RemotePath:
    """A run, a checkpoint or one of their files in an object store. `str` gives its URL.

    Only the trainer constructs one. It has `/`, and those methods of `Path` that read.
    """

    _folder: RemoteFolder
    _parts: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join((self._folder.url, *self._parts))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self._folder, (*self._parts, *name.split("/")))

    @property
    def name(self) -> str:
        """The last part of the URL."""
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        """The folder above. A run is its own parent, as the root of a file system is."""
        return RemotePath(self._folder, self._parts[:-1])

    def absolute(self) -> "RemotePath":
        """This path, since a URL is absolute."""
        return self

    def resolve(self) -> "RemotePath":
        """This path, since a store has no links."""
        return self

    def is_symlink(self) -> bool:
        """Always false."""
        return False

    def is_file(self) -> bool:
        """Whether an object has this path."""
        try:
            return bool(self._parts) and self.stat().st_size >= 0
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        """Whether anything lies below this path."""
        return bool(self._folder.names_in(self._parts))

    def exists(self) -> bool:
        """Whether it is a file or a folder."""
        return self.is_file() or self.is_dir()

    def stat(self) -> os.stat_result:
        """Only `st_size` is filled in."""
        return os.stat_result((*[0] * 6, self._folder.size_of(key_of(self)), 0, 0, 0))

    def iterdir(self) -> Iterator["RemotePath"]:
        """The files and folders directly below."""
        return (self / name for name in self._folder.names_in(self._parts))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        """The paths below that match. `**` matches one level only, as `*` does."""
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def read_bytes(self) -> bytes:
        """The whole object."""
        return self._folder.store.read(key_of(self))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """The whole object, in memory."""
        return io.BytesIO(self.read_bytes())


def folder_of(path: RemotePath) -> RemoteFolder:
    return path._folder


def parts_of(path: RemotePath) -> tuple[str, ...]:
    """Its path inside its run."""
    return path._parts


def key_of(path: RemotePath) -> str:
    """Where the store has it."""
    if (key := path._folder.key_of(path._parts)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such object", str(path))
    return key


def read_range(path: RemotePath, start: int, length: int) -> bytearray:
    return path._folder.store.read_range(key_of(path), start, length)


Location: TypeAlias = Path | RemotePath


def locate(given: "str | Location") -> Location:
    """A URL of a run or of a checkpoint, or a local path. This sends no request.

    A remote run is read as it is at the next use, and later changes to it do not show.
    """
    if isinstance(given, RemotePath):
        return RemotePath(RemoteFolder(given._folder.url), given._parts)
    if not is_url(given):
        return Path(given)
    root, parts = store_url(given), ""
    if checkpoint := _CHECKPOINT.fullmatch(root):
        root, parts = checkpoint.groups()
    return RemotePath(RemoteFolder(root), tuple(filter(None, parts.split("/"))))


def is_present(file: Location) -> bool:
    """Whether anything has this file's name, be it a link that leads nowhere."""
    return file.is_file() if isinstance(file, RemotePath) else os.path.lexists(file)


def as_given(given: "str | Location") -> Location:
    """What a user passed to a function, with a local path made absolute."""
    return place.expanduser().absolute() if isinstance(place := locate(given), Path) else place
