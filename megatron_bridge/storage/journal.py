"""A remote run's journal, which says who owns the run and where its files are.

Each entry holds the whole state, and the one with the highest number counts. An entry is only ever
created, on the condition that its number is free. A job takes the run over by creating the next
entry, and the job before it can then add none. docs/reference/checkpoint-format.md has the layout.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, TypeAdapter

from megatron_bridge.storage.object_store import ObjectStore, Unreachable

FORMAT = 1
JOURNAL, CHECKPOINTS = "journal", "checkpoints"

_KEY = r"^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$"  # none leads upwards
_Key = Annotated[str, Field(pattern=_KEY)]


@dataclass(frozen=True)
class Entry:
    number: int = 0
    job: int = 0
    """The number of the entry by which the owner took the run."""
    mark: str = ""
    """Unique to the owner."""
    launchers: tuple[str, ...] = ()
    """The ids of the processes that started the owner's ranks, and may restart them."""
    ousted: tuple[str, ...] = ()
    """Those of earlier owners, whose restarts must not take the run back."""
    files: _Key = ""
    """The folder of the status, the metrics and the run's other records."""
    checkpoints: dict[_Key, _Key] = field(default_factory=dict)
    """The keys of the paths below `checkpoints/`. The longest path that matches counts."""
    format: int = FORMAT


def is_key(name: str) -> bool:
    return bool(re.match(_KEY, name))


def entry_key(number: int) -> str:
    return f"{JOURNAL}/{number:010d}.json"


def newest_number(store: ObjectStore) -> int:
    """0 if there is no journal."""
    names = (re.fullmatch(r"(\d{10})\.json", name) for name in store.names(JOURNAL)[0])
    return max((int(name[1]) for name in names if name), default=0)


def newest_entry(store: ObjectStore) -> Entry | None:
    while number := newest_number(store):
        if entry := read_entry(store, number):  # or the owner has just replaced it
            return entry
    return None


def read_entry(store: ObjectStore, number: int) -> Entry | None:
    try:
        return _parse(store.read(entry_key(number)), f"{store.url}/{entry_key(number)}")
    except FileNotFoundError:
        return None


def append(store: ObjectStore, entry: Entry) -> bool:
    """Returns False if another job has taken that number."""
    return store.create(entry_key(entry.number), _content(entry))


def is_guarded(store: ObjectStore, entry: Entry) -> bool:
    """Whether the store refuses to create an entry that it has. If not, the meaning stays."""
    return not store.create(entry_key(entry.number), _content(entry) + b"\n")


def _content(entry: Entry) -> bytes:
    return TypeAdapter(Entry).dump_json(entry, indent=2)


def _parse(content: bytes, where: str) -> Entry:
    try:
        entry = TypeAdapter(Entry).validate_json(content)
    except ValueError:
        entry = None
    if entry is not None and entry.format > FORMAT:
        raise Unreachable(f"{where} is from a later version. Upgrade megatron-bridge-hooks.")
    if entry is None or not where.endswith(entry_key(entry.number)):
        raise Unreachable(f"{where} is damaged. Restore it from a copy.")
    return entry
