"""Reading documents from plain text and JSON Lines, in bounded memory."""

import itertools
import json
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.sections import PYTHON_TEXT
from megatron_bridge.config.text import open_text

MAX_RECORD_CHARACTERS = 1 << 27

_BLOCK_CHARACTERS = 1 << 20
_JSON_LINES = (".jsonl", ".ndjson", ".json")
# Read as plain text, these would train on their markup or their bytes without a complaint.
_NOT_TEXT = (
    *(".csv", ".tsv", ".xlsx", ".docx", ".pdf", ".parquet", ".arrow", ".npy", ".bin", ".idx"),
    *(".gz", ".zst", ".bz2", ".xz", ".zip", ".tar"),
)
# Tokenizers keep a lone line break apart from its neighbours, so a cut there changes no token.
_CUTS = (re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool = True


def source_problem(source: str) -> str | None:
    """What is wrong with a source, as far as that shows without reading it."""
    if source == PYTHON_TEXT:
        return None
    path = Path(source)
    if path.is_dir():
        return f"{path} is a folder. Give one text or JSON Lines file."
    if not path.is_file():
        return f"there is no file {path}. Correct the path."
    if path.suffix.lower() in _NOT_TEXT:
        return f"cannot read {path.suffix} files ({path}). Give plain text or JSON Lines (.jsonl)."
    if path.stat().st_size == 0:
        return f"{path} is empty. Give a file with text in it."
    return None


def source_version(source: str) -> list[object]:
    """Changes whenever the source's text may have."""
    if source == PYTHON_TEXT:
        return [source, sys.version]
    status = Path(source).stat()
    return [source, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read_passages(source: str, text_field: str) -> Iterator[Passage]:
    if source == PYTHON_TEXT:
        return _read_python_text()
    path = Path(source)
    if path.suffix.lower() in _JSON_LINES:
        return _read_json_lines(path, text_field)
    return _read_plain_text(path)


def _read_plain_text(path: Path) -> Iterator[Passage]:
    """The file is one document. Whether an editor ended it with a newline makes no difference."""
    text, started = "", False
    with open_text(path) as file:
        while block := file.read(_BLOCK_CHARACTERS):
            if len(text) >= _BLOCK_CHARACTERS // 2:
                found = (cut.match(text, len(text) * 3 // 4) for cut in _CUTS)
                end = next((match.end() for match in found if match), len(text))
                yield Passage(text[:end], ends_document=False)
                text, started = text[end:], True
            text += block
    if started or text.strip():
        yield Passage(text.rstrip("\n"))


def _read_json_lines(path: Path, text_field: str) -> Iterator[Passage]:
    with open_text(path) as file:
        for number in itertools.count(1):
            line = file.readline(MAX_RECORD_CHARACTERS + 1)
            if not line:
                return
            try:
                text = _text_of_record(line, text_field)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            if text.strip():
                yield Passage(text)


def _text_of_record(line: str, text_field: str) -> str:
    if len(line) > MAX_RECORD_CHARACTERS:
        raise InputError(f"a record is limited to {MAX_RECORD_CHARACTERS:,} characters. Split it.")
    line = line.lstrip("\ufeff").strip()  # joining files leaves their marks inside
    if not line:
        return ""
    shape = f'Each line must be one JSON object, such as {{"{text_field}": "..."}}.'
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"broken JSON at column {error.colno} ({error.msg}). {shape}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"unreadable JSON ({error}). {shape}") from None
    if not isinstance(record, dict):
        raise InputError(f"this is not an object. {shape}")
    if text_field not in record:
        fields = ", ".join(map(repr, itertools.islice(record, 10))) or "no fields"
        raise InputError(
            f"there is no field {text_field!r}; the record has {fields}. Set data.text_field."
        )
    text = record[text_field]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise InputError(
            f"the field {text_field!r} holds {type(text).__name__}, not text. Set data.text_field."
        )
    # Scraped text has emoji that were cut in half, which no tokenizer accepts.
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def _read_python_text() -> Iterator[Passage]:
    """Real text that every machine has: Python's documentation topics and its library's source."""
    from pydoc_data.topics import topics

    for name in sorted(topics):
        yield Passage(topics[name])
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if text := path.read_text(encoding="utf-8", errors="replace"):
            yield Passage(text)
