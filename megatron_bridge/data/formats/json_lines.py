"""JSON objects: one a line, or in an array, or pretty-printed one after another."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import DataRecord, numbered_lines, too_long
from megatron_bridge.errors import InputError
from megatron_bridge.storage.text import open_text

_BLOCK_CHARACTERS = 1 << 16
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")  # joining files leaves their marks inside
_NOT_BY_LINES = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*\n)")


def read_json(path: Path, wanted: Sequence[str]) -> Iterator[DataRecord]:
    example = f'one JSON object, such as {{"{wanted[0]}": "..."}}.'
    with open_text(path) as file:
        by_lines = not _NOT_BY_LINES.match(file.read(4096))
    with open_text(path) as file:
        if by_lines:
            yield from _read_lines(path, file, f"Each line must be {example}")
        else:
            yield from _Scanner(path, file, f"Each record must be {example}").read()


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


class _Scanner:
    """Reads objects wherever their lines break, and holds little more than one of them."""

    def __init__(self, path: Path, file: TextIO, advice: str) -> None:
        self._path, self._file, self._advice = path, file, advice
        self._text, self._at = "", 0
        self._first_line = 1
        self._records_read = 0

    def read(self) -> Iterator[DataRecord]:
        while self._peek():
            if not self._take("["):
                yield self._record()
                continue
            while not self._take("]"):
                yield self._record()
                if not self._take(",") and self._peek() not in ("]", ""):
                    raise self._error("broken JSON (a comma or ] is missing)", self._at)

    def _record(self) -> DataRecord:
        if not (first := self._peek()):
            raise self._error("the array is never closed, so the file may be cut short", self._at)
        if first != "{":
            raise self._error("this is not an object", self._at)
        where = f"{self._path}, record {self._records_read + 1}"
        fields, end = self._decode(where)
        if end - self._at > base.MAX_RECORD_CHARACTERS:
            raise too_long(where)
        self._at, self._records_read = end, self._records_read + 1
        return DataRecord(fields, where)

    def _decode(self, where: str) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The decoder points at the start of the string, word or escape that ran out.
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and len(self._text) - self._at > base.MAX_RECORD_CHARACTERS:
                    raise too_long(where) from None
                if not (ran_out and self._read_more()):
                    raise self._error(f"broken JSON ({error.msg})", error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._error(f"unreadable JSON ({error})", self._at) from None

    def _peek(self) -> str:
        """The next character that is not a space. Empty at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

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
        return InputError(
            f"{self._path}, line {line}: {problem}, at record {self._records_read + 1}. "
            f"{self._advice}"
        )
