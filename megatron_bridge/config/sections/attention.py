"""The sections of `model` for attention: RoPE scaling, and multi-head latent attention (MLA)."""

import math
from typing import Literal, Self

from pydantic import model_validator

from megatron_bridge.config.sections.base import NonNegative, Positive, Section, Width
from megatron_bridge.config.units import PositiveCount
from megatron_bridge.families.hf_config import ROPE_FIELDS


class RopeScaling(Section):
    """RoPE scaling for a longer context: divides the rotary frequencies by `factor`."""

    rope_type: Literal["llama3", "linear", "yarn"] = "llama3"
    """`linear` (position interpolation) scales all frequencies. `llama3` and `yarn` (YaRN; Peng et
    al., 2023) scale only the low ones, and `yarn` also sharpens the attention."""
    factor: Positive
    """The divisor of the RoPE frequencies."""
    low_freq_factor: Positive = 1.0
    """For `llama3`: a frequency that makes fewer than this many rotations over the original
    context is divided by the full `factor`."""
    high_freq_factor: Positive = 4.0
    """For `llama3`: a frequency that makes more than this many rotations over the original
    context is not scaled. It must exceed `low_freq_factor`."""
    original_max_position_embeddings: PositiveCount = 8192
    """For `llama3` and `yarn`: the context length before scaling, in tokens."""
    beta_slow: Positive = 1.0
    """For `yarn`: what `low_freq_factor` is for `llama3`."""
    beta_fast: Positive = 32.0
    """For `yarn`: what `high_freq_factor` is for `llama3`."""
    truncate: bool = True
    """For `yarn`: round the range of partly scaled frequencies outwards to whole ones."""
    attention_factor: Positive | None = None
    """For `yarn`: multiplies the rotated queries and keys, by default by `1 + 0.1 ln(factor)`."""
    mscale: NonNegative | None = None
    """For `yarn`, with `mscale_all_dim`, as in DeepSeek: the default `attention_factor` becomes
    `(1 + 0.1 mscale ln(factor)) / (1 + 0.1 mscale_all_dim ln(factor))`."""
    mscale_all_dim: NonNegative | None = None
    """See `mscale`. With latent attention, the square of that denominator also multiplies the
    default `softmax_scale`."""

    @property
    def amplitude(self) -> float:
        """What the rotation multiplies a vector's length by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.sharpening(self.mscale) / self.sharpening(self.mscale_all_dim)
        return self.sharpening(1.0)

    def sharpening(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    def in_effect(self) -> dict[str, object]:
        return self.model_dump(include={"rope_type", *ROPE_FIELDS[self.rope_type]})

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor. Change one of them.")
        if self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must not be below beta_slow. Change one of them.")
        yarn, llama3 = ROPE_FIELDS["yarn"], ROPE_FIELDS["llama3"]
        own, others = (yarn, llama3) if self.rope_type == "yarn" else (llama3, yarn)
        for key in others:
            if key not in own and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is not for rope_type {self.rope_type}. Remove it.")
        return self


class LatentAttentionConfig(Section):
    """Multi-head latent attention (MLA; DeepSeek-AI, 2024). The keys are Megatron-LM's."""

    q_lora_rank: Width | None = None
    """The size of the queries' latent vector. With null, they are projected directly."""
    kv_lora_rank: Width = 512
    """The size of the latent vector that the keys and values share."""
    qk_head_dim: Width = 128
    """The features of a query or key head that RoPE leaves alone."""
    qk_pos_emb_head_dim: Width = 64
    """The features of a query or key head that RoPE rotates, an even number."""
    v_head_dim: Width = 128
    """The size of a value head."""
    rotary_interleaved: bool = False
    """Rotate adjacent features together, as DeepSeek does, and not those half a head apart."""
