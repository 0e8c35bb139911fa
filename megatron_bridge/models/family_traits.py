"""The norm, position embedding, activation and chunk class of each built-in model family."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.engine.model.chunk import Chunk
from megatron_bridge.engine.model.esm2_chunk import EncoderChunk


@dataclass(frozen=True)
class FamilyTraits:
    normalization: str
    positions: str
    activation: Callable[[torch.Tensor], torch.Tensor]
    gated: bool
    biases: bool
    chunk: type[Chunk] = Chunk
    options: Callable[[ModelConfig], dict[str, Any]] = lambda settings: {}
    """Returns the chunk class's arguments, other than those of Megatron's `GPTModel`."""


FAMILY_TRAITS = {
    "gpt": FamilyTraits(
        normalization="LayerNorm",
        positions="learned_absolute",
        activation=functools.partial(F.gelu, approximate="tanh"),
        gated=False,
        biases=True,
    ),
    "llama": FamilyTraits(
        normalization="RMSNorm", positions="rope", activation=F.silu, gated=True, biases=False
    ),
    "esm2": FamilyTraits(
        normalization="LayerNorm",
        positions="rope",
        activation=F.gelu,
        gated=False,
        biases=True,
        chunk=EncoderChunk,
        options=lambda settings: {
            "dropped_token": settings.mask_token_id if settings.token_dropout else None
        },
    ),
}


def traits_of(settings: ModelConfig) -> FamilyTraits:
    """A custom model gets GPT's traits, which are the usual ones in Megatron."""
    return FAMILY_TRAITS.get(settings.family, FAMILY_TRAITS["gpt"])
