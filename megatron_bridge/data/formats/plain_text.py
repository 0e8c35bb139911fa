"""Plain text, where a file is one document, and the built-in sample corpus."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.config.sections.sources import PYTHON_TEXT
from megatron_bridge.data.formats.base import DataRecord
from megatron_bridge.storage.text import open_text

_BLOCK_CHARACTERS = 1 << 20
# Tokenizers keep a lone line break apart from its neighbours, so a cut there changes no token.
_AT_LINE_BREAK = re.compile(r".*\S\n(?=\S)", re.DOTALL)
_AT_SPACE = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_plain_text(path: Path) -> Iterator[DataRecord]:
    """A long file is yielded in several parts. Newlines at the end of the file are dropped."""
    text = ""
    started = False
    line = 1
    with open_text(path) as file:
        while block := file.read(_BLOCK_CHARACTERS):
            if len(text) >= _BLOCK_CHARACTERS // 2:
                tail = len(text) * 3 // 4
                cut = _AT_LINE_BREAK.match(text, tail) or _AT_SPACE.match(text, tail)
                end = cut.end() if cut else len(text)
                yield DataRecord(text[:end], f"{path}, line {line}", ends_document=False)
                line += text.count("\n", 0, end)
                text = text[end:]
                started = True
            text += block
    if started or text.strip():
        yield DataRecord(text.rstrip("\n"), f"{path}, line {line}")


def read_python_text() -> Iterator[DataRecord]:
    """Real text that every machine has: Python's documentation topics and its library's source."""
    from pydoc_data.topics import topics

    for number, name in enumerate(sorted(topics), 1):
        yield DataRecord(topics[name], f"{PYTHON_TEXT}, record {number}")
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if text := path.read_text(encoding="utf-8", errors="replace"):
            yield DataRecord(text, f"{path}, line 1")
