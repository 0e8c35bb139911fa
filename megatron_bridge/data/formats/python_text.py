"""Real text that every machine has: Python's documentation topics and its library's source."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.config.sections.sources import PYTHON_TEXT
from megatron_bridge.data.formats.base import Record


def read_python_text() -> Iterator[Record]:
    from pydoc_data.topics import topics

    for number, name in enumerate(sorted(topics), 1):
        yield Record(topics[name], f"{PYTHON_TEXT}, record {number}")
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if text := path.read_text(encoding="utf-8", errors="replace"):
            yield Record(text, f"{path}, line 1")
