"""`Location`: a local path, or a path in an object store that is read with the same methods."""

import fnmatch
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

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


class _Status(NamedTuple):
    st_size: int


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A run, a checkpoint or one of their files in an object store. As text, it is its URL."""

    root: str
    parts: tuple[str, ...]
    folder: RemoteFolder = field(compare=False)

    def __str__(self) -> str:
        return "/".join((self.root, *self.parts))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, parts=(*self.parts, *name.split("/")))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        """The URL that was opened is its own parent, as the root of a file system is."""
        return replace(self, parts=self.parts[:-1])

    @property
    def key(self) -> str:
        """Where the store has it."""
        if (key := self.folder.key_of(self.parts)) is None:
            raise FileNotFoundError(2, "No such object", str(self))
        return key

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def absolute(self) -> "RemotePath":
        return self

    def resolve(self) -> "RemotePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        try:
            return bool(self.parts) and self.stat().st_size >= 0
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return bool(self.folder.names_in(self.parts))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> _Status:
        return _Status(self.folder.size_of(self.key))

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.folder.names_in(self.parts))

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def read_bytes(self) -> bytes:
        return self.folder.store.read(self.key)

    def read_range(self, start: int, length: int) -> bytearray:
        return self.folder.store.read_range(self.key, start, length)

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BytesIO(self.read_bytes())


Location: TypeAlias = Path | RemotePath


def locate(given: "str | Location") -> Location:
    """A URL of a run or of a checkpoint, or a local path. This sends no request.

    A remote run is read as it is at the next use, and later changes to it do not show.
    """
    if isinstance(given, RemotePath):
        return replace(given, folder=RemoteFolder(given.root))
    if not is_url(given):
        return Path(given)
    root, parts = store_url(given), ""
    if checkpoint := _CHECKPOINT.fullmatch(root):
        root, parts = checkpoint.groups()
    return RemotePath(root, tuple(filter(None, parts.split("/"))), RemoteFolder(root))


def is_present(file: Location) -> bool:
    """Whether anything has this file's name, be it a link that leads nowhere."""
    return file.is_file() if isinstance(file, RemotePath) else os.path.lexists(file)


def as_given(given: "str | Location") -> Location:
    """What a user passed to a function, with a local path made absolute."""
    return place.expanduser().absolute() if isinstance(place := locate(given), Path) else place
