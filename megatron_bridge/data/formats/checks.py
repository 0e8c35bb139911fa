"""What readers of several formats refuse, in the same words."""

import importlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from megatron_bridge.data.formats import base
from megatron_bridge.errors import InputError, install_command


def too_long(where: str) -> InputError:
    limit = base.MAX_RECORD_CHARACTERS
    return InputError(f"{where}: a record is limited to {limit:,} characters. Split it.")


def numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Lines without their ends. One that is too long is refused before it is read whole."""
    limit = base.MAX_RECORD_CHARACTERS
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
    """What a library's error says, fit to quote in a message."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
