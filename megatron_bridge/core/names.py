"""Names made from those of classes."""

import itertools
import re
from collections.abc import Container


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def free_name(stem: str, taken: Container[str]) -> str:
    """`stem`, or else the first of `stem_2`, `stem_3` and so on."""
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)
