"""The frequencies of rotary position embeddings (RoPE), with linear, Llama 3 or YaRN scaling."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.config.sections.attention import RopeScaling
from megatron_bridge.config.sections.model import ModelConfig


def table_of(model: ModelConfig, layer: int) -> int | None:
    """Which of the chunk's RoPE tables a layer uses, if any."""
    if model.rope_of(layer) is None:
        return None
    return 1 if model.window_rotary_base and model.window_of(layer) else 0


def set_frequencies(chunk: Any, model: ModelConfig, device: torch.device) -> None:
    """Megatron's own options for scaling let only one constant be set."""
    if not model.has_rope:
        return
    rotary, latent = chunk.rotary_pos_emb, model.multi_latent_attention
    size = latent.qk_pos_emb_head_dim if latent else model.head_size
    if stored := model.stored_frequencies:
        rotary.inv_freq = torch.tensor(stored, device=device)
    elif latent:
        rotary.inv_freq = _frequencies(model.rotary_base, size, device)
    if model.rope_scaling is not None:
        rotary.inv_freq = _scaled(rotary.inv_freq, model.rope_scaling, model.rotary_base)
        chunk.rope_amplitude = model.rope_scaling.amplitude
    if model.window_rotary_base:
        chunk.window_frequencies = _frequencies(model.window_rotary_base, size, device)


def _frequencies(base: float, size: int, device: torch.device) -> Tensor:
    powers: Tensor = base ** (torch.arange(0, size, 2, device=device) / size)
    return powers.reciprocal()


def _scaled(frequencies: Tensor, scaling: RopeScaling, base: float) -> Tensor:
    slowed = frequencies / scaling.factor
    if scaling.rope_type == "linear":
        return slowed
    if scaling.rope_type == "yarn":
        return frequencies.lerp(slowed, _yarn_ramp(frequencies, scaling, base))
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return slowed.lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def _yarn_ramp(frequencies: Tensor, scaling: RopeScaling, base: float) -> Tensor:
    """How much of the scaling each frequency gets. YaRN's ramp is linear in their index."""
    count, context = len(frequencies), scaling.original_max_position_embeddings
    first, last = (
        count * math.log(context / (2 * math.pi * turns), base)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    indices = torch.arange(count, device=frequencies.device)
    return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)
