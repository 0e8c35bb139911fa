"""Tries the code that a recipe's model needs: its own layers, or transformers' module."""

import math
from collections.abc import Iterator

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.errors import InputError, RecipeError


def model_code_problems(model: ModelConfig) -> Iterator[str]:
    """It imports torch, but only for such a model."""
    try:
        if model.parts or isinstance(model, TransformersModelConfig):
            parameter_count(model, model.vocab_size)
    except RecipeError as error:
        yield from error.problems
    except InputError as error:
        yield f"model.pretrained: {error}"
    else:
        if isinstance(model, TransformersModelConfig):
            yield from _length_problems(model)


def _length_problems(model: TransformersModelConfig) -> Iterator[str]:
    from megatron_bridge.models.transformers_module import module_config, position_limit

    if model.seq_length > (limit := position_limit(module_config(model)) or model.seq_length):
        yield (
            f"model.seq_length: {model.seq_length} is more than {model.pretrained} has positions "
            f"for ({limit}). Lower it."
        )


def parameter_count(model: ModelConfig, vocab_size: int | None) -> int:
    """Not for a custom model, whose size is known only once it is built."""
    if not isinstance(model, TransformersModelConfig):
        return sum(map(math.prod, parameter_shapes(model, vocab_size or 0).values()))
    from megatron_bridge.models.transformers_module import meta_module

    return sum(each.numel() for each in meta_module(model, vocab_size).parameters())
