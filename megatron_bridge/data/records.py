"""What every reader of text yields, whatever the format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_RECORD_CHARACTERS = 1 << 27


class Record(NamedTuple):
    content: str | Mapping[str, Any]
    """Text, or a row's fields."""
    where: str
    """For messages, such as `corpus.jsonl, line 3`."""
    ends_document: bool = True
    """False for a part of a long text, which the next record continues."""
