"""JSON Lines, JSON arrays and concatenated pretty-printed objects, parsed by Python's json.

json cannot stream an array, so `_ObjectReader` steps over the brackets and commas between records.
The streaming libraries cannot replace it. On half a surrogate pair, which is common in scraped
text, ijson changes the text or fails, and json-stream fails. Neither says which line is at fault.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import DataRecord, numbered_lines, too_long
from megatron_bridge.errors import InputError
from megatron_bridge.storage.text import open_text

_BLOCK_CHARACTERS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # concatenated files have byte-order marks in the middle
_NOT_BY_LINES = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*\n)")


def read_json(path: Path, wanted: Sequence[str]) -> Iterator[DataRecord]:
    example = f'one JSON object, such as {{"{wanted[0]}": "..."}}.'
    with open_text(path) as file:
        by_lines = not _NOT_BY_LINES.match(file.read(4096))
    with open_text(path) as file:
        if by_lines:
            yield from _read_lines(path, file, f"Each line must be {example}")
        else:
            yield from _ObjectReader(path, file, f"Each record must be {example}").read()


def _read_lines(path: Path, file: TextIO, advice: str) -> Iterator[DataRecord]:
    for number, line in numbered_lines(path, file):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        where = f"{path}, line {number}"
        try:
            fields = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where}: broken JSON at column {error.colno} ({error.msg}). {advice}"
            ) from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{where}: unreadable JSON ({error}). {advice}") from None
        if not isinstance(fields, dict):
            raise InputError(f"{where}: this is not an object. {advice}")
        yield DataRecord(fields, where)


class _ObjectReader:
    """Gives json one object at a time, and holds little more than that object in memory."""

    def __init__(self, path: Path, file: TextIO, advice: str) -> None:
        self._path = path
        self._file = file
        self._advice = advice
        self._text, self._at = "", 0
        self._first_line = self._record_number = 1

    def read(self) -> Iterator[DataRecord]:
        in_array = needs_comma = False
        while character := self._peek():
            if character == ("]" if in_array else "[") or (character == "," and needs_comma):
                in_array = character != "]"
                needs_comma = False
                self._at += 1
            elif needs_comma:
                raise self._error("broken JSON (a comma or ] is missing)", self._at)
            elif character != "{":
                raise self._error("this is not an object", self._at)
            else:
                yield self._record(f"{self._path}, record {self._record_number}")
                self._record_number += 1
                needs_comma = in_array
        if in_array:
            raise self._error("the array is never closed, so the file may be cut short", self._at)

    def _record(self, where: str) -> DataRecord:
        while True:
            try:
                fields, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # The decoder points at the start of the string, word or escape that ran out.
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and len(self._text) - self._at > base.MAX_RECORD_CHARACTERS:
                    raise too_long(where) from None
                if not (ran_out and self._read_more()):
                    raise self._error(f"broken JSON ({error.msg})", error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._error(f"unreadable JSON ({error})", self._at) from None
        if end - self._at > base.MAX_RECORD_CHARACTERS:
            raise too_long(where)
        self._at = end
        return DataRecord(fields, where)

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def _read_more(self) -> bool:
        # Doubling keeps the retries of a long record linear in its length.
        held = len(self._text) - self._at
        size = min(held, base.MAX_RECORD_CHARACTERS + 1 - held)
        if block := self._file.read(max(size, _BLOCK_CHARACTERS)):
            self._first_line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _error(self, problem: str, position: int) -> InputError:
        line = self._first_line + self._text.count("\n", 0, position)
        where = f"{self._path}, line {line}"
        return InputError(f"{where}: {problem}, at record {self._record_number}. {self._advice}")
