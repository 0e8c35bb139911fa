"""What every reader of text yields, whatever the format."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 1 << 27


class Record(NamedTuple):
    content: str | Mapping[str, Any]
    """Text, or a row's fields."""
    where: str
    """For messages, such as `corpus.jsonl, line 3`."""
    ends_document: bool = True
    """False for a part of a long text, which the next record continues."""


class Shard(NamedTuple):
    """A part of a source that can be read on its own, from its start: usually a file."""

    records: Callable[[], Iterator[Record]]
    version: Any
    """JSON values that change whenever the records may have."""
    size: int = 0
    """In bytes, if known."""
    name: str = ""


def rough_size(value: Any) -> int:
    """About the bytes that a record's content takes in memory."""
    if isinstance(value, str):
        return len(value) + 64
    if isinstance(value, Mapping):
        return sum(map(rough_size, value.values())) + 192
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(rough_size, value))
    return 8 * len(value) if isinstance(value, list) else int(getattr(value, "nbytes", 32))
