"""Scaled rotary positions. Megatron's own option fixes all of Llama 3's constants but one."""

import math

import torch

from megatron_bridge.config.sections.model import RopeScaling


def scale_frequencies(frequencies: torch.Tensor, scaling: RopeScaling) -> torch.Tensor:
    slowed = frequencies / scaling.factor
    if scaling.rope_type == "linear":
        return slowed
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return slowed.lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))
