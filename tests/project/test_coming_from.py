"""docs/coming-from.md names only settings that exist."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from megatron_bridge import Recipe
from megatron_bridge.hooks import BUILT_IN

PAGE = (Path(__file__).parents[2] / "docs/coming-from.md").read_text()
OURS = [key for cell in re.findall(r"(?m)^\|(.*?)\|", PAGE) for key in re.findall("`(.*?)`", cell)]


def keys_of(kind):
    """What may follow a key of this type, through any unions and lists."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return {name: each for part in get_args(kind) for name, each in keys_of(part).items()}


def test_the_tables_are_found():
    assert {"seed", "model.moe.num_experts", "hooks.checkpoint.keep"} <= set(OURS)


@pytest.mark.parametrize("key", dict.fromkeys(OURS))
def test_our_key_exists(key):
    known = BUILT_IN if key.startswith("hooks.") else keys_of(Recipe)
    for name in key.removeprefix("hooks.").split("."):
        assert name in known
        known = keys_of(known[name])
