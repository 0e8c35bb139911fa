"""The records that every format's reader yields, and the checks that the readers share."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megatron_bridge.errors import InputError, install_command

MAX_RECORD_CHARACTERS = 1 << 27


class DataRecord(NamedTuple):
    content: str | Mapping[str, Any]
    """Text, or a row's fields."""
    where: str
    """For messages, such as `corpus.jsonl, line 3`."""
    ends_document: bool = True
    """False for a part of a long text, which the next record continues."""


class DataShard(NamedTuple):
    """A part of a source that can be read on its own, from its start: usually a file."""

    records: Callable[[], Iterator[DataRecord]]
    version: Any
    """JSON values that change whenever the records may have."""
    size: int = 0
    """In bytes, if known."""
    name: str = ""
    runs_code: bool = False
    """Whether reading it may run a user's code."""


def rough_size(value: Any) -> int:
    """Roughly how many bytes a record's content takes in memory."""
    if isinstance(value, str):
        return len(value) + 64
    if isinstance(value, Mapping):
        return sum(map(rough_size, value.values())) + 192
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return sum(map(rough_size, value))
    return 8 * len(value) if isinstance(value, list) else int(getattr(value, "nbytes", 32))


def too_long(where: str) -> InputError:
    limit = MAX_RECORD_CHARACTERS
    return InputError(f"{where}: a record is limited to {limit:,} characters. Split it.")


def numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Lines without their newlines. An overlong line is refused before all of it is read."""
    limit = MAX_RECORD_CHARACTERS
    for number in itertools.count(1):
        if not (line := file.readline(limit + 1)):
            return
        if len(line := line.removesuffix("\n")) > limit:
            raise too_long(f"{path}, line {number}")
        yield number, line


def wanted_columns(table: object, columns: Sequence[str], wanted: Sequence[str]) -> list[str]:
    if found := [name for name in dict.fromkeys(wanted) if name in columns]:
        return found
    raise no_wanted_column(table, columns, wanted)


def no_wanted_column(table: object, columns: Sequence[str], wanted: Sequence[str]) -> InputError:
    listed = ", ".join(repr(name[:40]) for name in columns[:20]) or "no columns"
    more = ", ..." if len(columns) > 20 else ""
    return InputError(
        f"{table}: there is no column {wanted[0]!r}; the table has {listed}{more}. "
        "Set data.text_field."
    )


def import_optional(module: str, purpose: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"reading {purpose} needs {module.partition('.')[0]} ({one_line(error)}). "
            f"Run: {install_command('datasets')}"
        ) from None


def one_line(error: BaseException) -> str:
    """A library's error message, shortened to one line for quoting."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
