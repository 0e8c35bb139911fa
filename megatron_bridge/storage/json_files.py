"""Reads JSON files that may be damaged or foreign, within the limits."""

import json
from typing import Any

from megatron_bridge import limits
from megatron_bridge.storage.locations import Location


def read_json(path: Location) -> Any:
    """Raises `OSError`, or `ValueError` if the file is not JSON or is past a limit."""
    _check_size(path.stat().st_size)
    return parse_json(path.read_bytes())


def parse_json(text: str | bytes) -> Any:
    _check_size(len(text))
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


def _check_size(size: int) -> None:
    if size > limits.JSON_FILE.most:
        raise ValueError(f"it exceeds the limit of {limits.JSON_FILE}")
