"""Commits, amends and removes a remote run's checkpoints, each by an entry in its journal."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from megatron_bridge.checkpoint.commit import write_description
from megatron_bridge.checkpoint.index import Index
from megatron_bridge.checkpoint.manifest import MANIFEST, Manifest, manifest_bytes, read_manifest
from megatron_bridge.checkpoint.remote.ownership import RemoteOwnership
from megatron_bridge.errors import InputError
from megatron_bridge.storage.journal import CHECKPOINTS
from megatron_bridge.storage.locations import Location, RemotePath, parts_of

Keys = dict[str, str]


class RemoteCheckpoints:
    """An object is never renamed or overwritten: the journal says what it is called."""

    def __init__(
        self, home: RemotePath, ownership: RemoteOwnership, send_records: Callable[[], None]
    ) -> None:
        self.for_export: Location = home / CHECKPOINTS / "weights-to-export"
        self._ownership, self._send_records = ownership, send_records
        self._saves, self._amendments = itertools.count(1), itertools.count(1)

    def destination(self, path: Location) -> "_Upload":
        name = _name_of(path)
        key = self._new_key(f"{next(self._saves):05d}-{name.replace('/', '-')}")
        return _Upload(self._ownership, self._send_records, name, key)

    def amend(self, path: Location, changes: dict[str, Any]) -> None:
        key = self._new_key(f"manifest-{next(self._amendments):05d}.json")
        manifest = read_manifest(path).model_copy(update=changes)
        self._ownership.store.write(key, manifest_bytes(manifest))
        _change_keys(self._ownership, lambda keys: keys | {_name_of(path / MANIFEST): key})
        self._ownership.publish()

    def set_aside(self, path: Location, suffix: str) -> Location:
        """Sends no request. The next entry records it, before anything that depends on it."""
        old, taken = _name_of(path), self._ownership.entry.checkpoints
        names = (f"{old}{f'-{number}' * (number > 1)}{suffix}" for number in itertools.count(1))
        new = next(name for name in names if name not in taken)

        def renamed(name: str) -> str:
            return new + name.removeprefix(old) if _is_in(name, old) else name

        _change_keys(self._ownership, lambda keys: {renamed(n): key for n, key in keys.items()})
        return path.parent / new

    def remove(self, path: Location) -> None:
        """What an outage leaves of it, the next job removes."""
        ownership, name = self._ownership, _name_of(path)
        gone = {n: key for n, key in ownership.entry.checkpoints.items() if _is_in(n, name)}
        _change_keys(ownership, lambda keys: {n: k for n, k in keys.items() if n not in gone})
        with suppress(InputError):
            ownership.publish()  # first, or a job that takes over now could need the objects
            for key in gone.values():
                below = [each.key for each in ownership.store.objects(key)]
                ownership.store.try_to_delete(below or [key])

    def discard(self, path: Location) -> None:
        """The objects stay until the next job starts: the store may have taken the commit."""

    def _new_key(self, name: str) -> str:
        return f"{self._ownership.prefix}/{CHECKPOINTS}/{name}"


@dataclass(frozen=True)
class _Upload:
    ownership: RemoteOwnership
    send_records: Callable[[], None]
    name: str
    key: str

    def write(self, file: str, pieces: Iterable[memoryview], size: int) -> None:
        self.ownership.store.write_pieces(f"{self.key}/{file}", pieces, size)

    def commit(self, index: Index, manifest: Manifest) -> None:
        with TemporaryDirectory() as folder:
            write_description(Path(folder), index, manifest)
            for file in Path(folder).iterdir():
                self.ownership.store.write(f"{self.key}/{file.name}", file)
        self.send_records()  # a job that resumes from here needs the metrics up to here
        self.note_commit()
        self.ownership.publish()

    def note_commit(self) -> None:
        _change_keys(self.ownership, lambda keys: keys | {self.name: self.key})


def _change_keys(ownership: RemoteOwnership, edit: Callable[[Keys], Keys]) -> None:
    ownership.change(lambda entry: replace(entry, checkpoints=edit(entry.checkpoints)))


def _name_of(path: Location) -> str:
    assert isinstance(path, RemotePath)
    return "/".join(parts_of(path)[1:])


def _is_in(name: str, folder: str) -> bool:
    return f"{name}/".startswith(f"{folder}/")
