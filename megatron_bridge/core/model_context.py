"""`ModelContext`, the argument of a function that builds a custom model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_bridge.config.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ModelContext:
    """Passed to a `family: file.py:build` function that has a parameter named `context`."""

    recipe: Recipe
    """The run's recipe."""
    vocab_size: int
    """The vocabulary size that the model must have."""
    megatron: Mapping[str, Any]
    """The arguments of Megatron's `GPTModel` for this rank's model chunk, with our fused layers."""
