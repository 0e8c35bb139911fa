"""Plain text: a file is one document."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.config.sections.sources import PYTHON_TEXT
from megatron_bridge.data.formats.base import DataRecord
from megatron_bridge.storage.text import open_text

_BLOCK_CHARACTERS = 1 << 20
# Tokenizers keep a lone line break apart from its neighbours, so a cut there changes no token.
_CUTS = (re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


def read_plain_text(path: Path) -> Iterator[DataRecord]:
    """Whether an editor ended the file with a newline makes no difference."""
    text, started, line = "", False, 1
    with open_text(path) as file:
        while block := file.read(_BLOCK_CHARACTERS):
            if len(text) >= _BLOCK_CHARACTERS // 2:
                found = (cut.match(text, len(text) * 3 // 4) for cut in _CUTS)
                end = next((match.end() for match in found if match), len(text))
                yield DataRecord(text[:end], f"{path}, line {line}", ends_document=False)
                text, started, line = text[end:], True, line + text.count("\n", 0, end)
            text += block
    if started or text.strip():
        yield DataRecord(text.rstrip("\n"), f"{path}, line {line}")


def read_python_text() -> Iterator[DataRecord]:
    from pydoc_data.topics import topics

    for number, name in enumerate(sorted(topics), 1):
        yield DataRecord(topics[name], f"{PYTHON_TEXT}, record {number}")
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if text := path.read_text(encoding="utf-8", errors="replace"):
            yield DataRecord(text, f"{path}, line 1")
