"""The recipe's `model` section."""

import math
from typing import Literal, Self

from pydantic import model_validator

from megatron_bridge.config.sections import Positive, Probability, Section, refuse
from megatron_bridge.config.units import PositiveCount


class ModelConfig(Section):
    family: Literal["gpt", "llama"]
    num_layers: PositiveCount
    hidden_size: PositiveCount
    ffn_hidden_size: PositiveCount | None = None
    num_attention_heads: PositiveCount
    num_query_groups: PositiveCount | None = None
    seq_length: PositiveCount
    vocab_size: PositiveCount | None = None
    dropout: Probability = 0.0
    tie_embeddings: bool = True
    rotary_base: Positive = 10000.0
    norm_epsilon: Positive = 1e-5
    init_method_std: Positive = 0.02
    recompute_granularity: Literal["selective", "full"] | None = None

    @property
    def ffn_size(self) -> int:
        """`ffn_hidden_size`, or the family's usual one."""
        if self.ffn_hidden_size is not None:
            return self.ffn_hidden_size
        # A gated MLP has three matrices, so 8/3 costs what 4 does with two.
        return (
            4 * self.hidden_size if self.family == "gpt" else math.ceil(self.hidden_size / 12) * 32
        )

    @property
    def reads_tokens(self) -> bool:
        return True

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        problems, heads = [], self.num_attention_heads
        if self.hidden_size % heads:
            problems.append(
                f"hidden_size ({self.hidden_size}) must be a multiple of "
                f"num_attention_heads ({heads}). Change one of them."
            )
        elif self.family == "llama" and self.hidden_size // heads % 2:
            problems.append(
                f"rotary positions need an even head size, but hidden_size / num_attention_heads "
                f"is {self.hidden_size // heads}. Change one of them."
            )
        if heads % self.query_groups:
            problems.append(
                f"num_attention_heads ({heads}) must be a multiple of "
                f"num_query_groups ({self.query_groups}). Change one of them."
            )
        refuse(problems)
        return self
