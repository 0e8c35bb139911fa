"""How the names of hooks, handlers and metrics are made."""

import itertools
import re
from collections.abc import Container

from megatron_bridge.config.sections.base import Split
from megatron_bridge.core.parameter_state import LIVE

_PREFIXES = {"train": "train_eval/", "valid": "val/", "test": "test/"}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def free_name(stem: str, taken: Container[str]) -> str:
    """`stem`, or else the first of `stem_2`, `stem_3` and so on."""
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


def metric_prefix(split: Split, weights: str = LIVE) -> str:
    """Of an evaluation's metrics: `val/`, or `val/ema/`."""
    return _PREFIXES[split] + f"{weights}/" * (weights != LIVE)
