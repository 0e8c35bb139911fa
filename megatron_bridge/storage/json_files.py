"""Reads JSON files that may be damaged or foreign, within the limits."""

import json
from pathlib import Path
from typing import Any

from megatron_bridge import limits


def read_json(path: Path) -> Any:
    """Raises `OSError`, or `ValueError` if the file is not JSON or is past a limit."""
    with path.open("rb") as file:
        return parse_json(file.read(limits.FILE.most + 1))


def parse_json(text: str | bytes) -> Any:
    if len(text) > limits.FILE.most:
        raise ValueError(f"it exceeds the limit of {limits.FILE}")
    too_deep = ValueError(f"it exceeds the limit of {limits.JSON_DEPTH}")
    try:
        values = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [values]
    for _ in range(limits.JSON_DEPTH.most + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return values
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise too_deep
