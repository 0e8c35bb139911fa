"""What sets one family of decoders apart from another."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from megatron_bridge.config.model import ModelConfig
from megatron_bridge.engine.chunk import Chunk


@dataclass(frozen=True)
class Family:
    normalization: str
    positions: str
    activation: Callable[[torch.Tensor], torch.Tensor]
    gated: bool
    biases: bool
    chunk: type[Chunk] = Chunk


FAMILIES = {
    "gpt": Family(
        normalization="LayerNorm",
        positions="learned_absolute",
        activation=functools.partial(F.gelu, approximate="tanh"),
        gated=False,
        biases=True,
    ),
    "llama": Family(
        normalization="RMSNorm", positions="rope", activation=F.silu, gated=True, biases=False
    ),
}


def family_of(settings: ModelConfig) -> Family:
    """A user's own model starts from GPT's settings, which are Megatron's usual ones."""
    return FAMILIES.get(settings.family, FAMILIES["gpt"])
