"""What a function that builds a model may ask for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_bridge.config.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ModelContext:
    """A `family: file.py:build` gets one if it has a parameter called `context`."""

    recipe: Recipe
    """The run's recipe."""
    vocab_size: int
    """How many tokens the model must know."""
    megatron: Mapping[str, Any]
    """The arguments of Megatron's `GPTModel` for this rank's chunk, with our fused layers."""
