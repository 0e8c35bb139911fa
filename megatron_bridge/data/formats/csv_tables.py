"""CSV and TSV. The csv module is not used, because its limit on a cell is the whole process's."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import DataRecord, no_wanted_column, numbered_lines, too_long
from megatron_bridge.errors import InputError
from megatron_bridge.storage.text import open_text

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\n"  # as a delimiter, since no line holds it
_HEAD_CHARACTERS = 1 << 20
_HEAD_LINES = 30
_ONE_COLUMN_TITLES = 3
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_OPENING = re.compile(r' *"')
_QUOTED = re.compile(r'((?:[^"]++|"")*+)(" *)?')
_QUOTING = 'Put the cell in quotes, and write each quote inside it as "".'


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    names: list[str]


def read_delimited(path: Path, wanted: Sequence[str]) -> Iterator[DataRecord]:
    with open_text(path) as file:
        head = file.read(_HEAD_CHARACTERS)
    if not head.strip():
        return
    header = _find_header(path, head.split("\n", _HEAD_LINES)[:_HEAD_LINES], wanted)
    columns = _columns(path, header, wanted)
    width, needed = len(header.names), max(columns.values()) + 1
    # A header typed as "id, text" shows that the space belongs to the delimiter.
    typed = head.split("\n", _HEAD_LINES)[header.lines_above].split(header.delimiter)[1:width]
    padding = " " if typed and all(name.startswith(" ") for name in typed) else ""
    with open_text(path) as file:
        lines = itertools.islice(numbered_lines(path, file), header.lines_above, None)
        rows = _rows(path, lines, header.delimiter, padding)
        for number, cells in itertools.islice(rows, 1, None):
            if not _filled(cells) or (width > 1 and _names(cells) == header.names):
                continue  # joining files repeats their header
            where = f"{path}, line {number}"
            if len(cells) < needed or _filled(cells[width:]):
                raise InputError(
                    f"{where}: the header has {width} cells and this row has {len(cells)}. "
                    f"Give it as many, and quote any that holds {header.delimiter!r} or a newline."
                )
            yield DataRecord({name: cells[index] for name, index in columns.items()}, where)


def _find_header(path: Path, head: list[str], wanted: Sequence[str]) -> _Header:
    """The first row that has a wanted name, split the way that shows most of them."""
    declared = _DECLARATION.fullmatch(head[0])
    start, delimiters = (1, declared[1]) if declared else (0, _DELIMITERS)
    keys = {_key(name) for name in wanted}

    def merit(row: _Header) -> tuple[int, int]:
        return len(keys.intersection(map(_key, row.names))), len(row.names)

    rows = []
    for above in range(start, len(head)):
        splits = (_Header(above, d, _names(_first_row(path, head[above:], d))) for d in delimiters)
        rows.append(row := max(splits, key=merit))
        if not merit(row)[0]:
            continue
        titles = [_first_row(path, [line], row.delimiter) for line in head[start:above]]
        if not _continues_a_table(row, titles):
            alone = _first_row(path, head[above:], _ONE_COLUMN)
            return row._replace(delimiter=_ONE_COLUMN) if _names(alone) == row.names else row
    # The header that the user meant is likely the first row of the commonest width.
    width = statistics.mode([len(row.names) for row in rows if row.names] or [0])
    names = next((row.names for row in rows if len(row.names) == width), [])
    raise no_wanted_column(path, names, wanted)


def _continues_a_table(row: _Header, above: list[list[str]]) -> bool:
    """Whether a wanted name is only a value, as in a column of content types."""
    if len(row.names) == 1:
        return sum(_filled(cells) > 0 for cells in above) > _ONE_COLUMN_TITLES
    return bool(above) and _filled(above[-1]) >= max(_filled(row.names), 2)


def _columns(path: Path, header: _Header, wanted: Sequence[str]) -> dict[str, int]:
    columns = {}
    for name in wanted:
        alike = [index for index, found in enumerate(header.names) if _key(found) == _key(name)]
        matches = [index for index in alike if header.names[index] == name] or alike
        if len(matches) > 1:
            raise InputError(
                f"{path}, line {header.lines_above + 1}: {len(matches)} columns are named "
                f"{name!r}. Rename all but one."
            )
        if matches:
            columns[name] = matches[0]
    return columns


def _rows(
    path: Path, lines: Iterator[tuple[int, str]], delimiter: str, padding: str = ""
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        line = line.removeprefix("\ufeff")  # joining files leaves their marks inside
        if '"' in line:
            yield number, _split_quoted(f"{path}, line {number}", line, lines, delimiter, padding)
        else:
            yield number, [cell.removeprefix(padding) for cell in line.split(delimiter)]


def _split_quoted(
    where: str, line: str, following: Iterator[tuple[int, str]], delimiter: str, padding: str
) -> list[str]:
    cells, at, size = [], 0, len(line)
    while at <= len(line):
        if opening := _OPENING.match(line, at):
            parts = []
            quoted = _QUOTED.match(line, opening.end())
            while quoted and not quoted[2]:
                parts.append(quoted[1])
                if (numbered := next(following, None)) is None:
                    break
                line = numbered[1]
                if (size := size + 1 + len(line)) > base.MAX_RECORD_CHARACTERS:
                    raise InputError(f"{too_long(where)} Or close its quote, if that is open.")
                quoted = _QUOTED.match(line)
            if not quoted or not quoted[2]:
                raise InputError(f"{where}: a quote is never closed. {_QUOTING}")
            if line[quoted.end() : quoted.end() + 1] in ("", delimiter):
                cells.append("\n".join([*parts, quoted[1]]).replace('""', '"'))
                at = quoted.end() + 1
                continue
            # Tab-separated files and lists are often written without quoting: "Hello," he said.
            if parts or delimiter not in ("\t", _ONE_COLUMN):
                raise InputError(f"{where}: a quote is not closed at its cell's end. {_QUOTING}")
        end = line.find(delimiter, at)
        end = len(line) if end < 0 else end
        cells.append(line[at:end].removeprefix(padding))
        at = end + 1
    return cells


def _first_row(path: Path, lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(_rows(path, enumerate(lines, 1), delimiter))[1]
    except InputError:
        return []  # a title, or another delimiter


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _key(name: str) -> str:
    return name.strip().casefold()


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
