"""Mistral (Jiang et al., 2023): Llama with a sliding window."""

from dataclasses import replace

from megatron_bridge.families.llama import FIELDS, LLAMA, with_defaults
from megatron_bridge.families.spec import ConfigKey

MISTRAL = replace(
    LLAMA,
    name="mistral",
    model_type="mistral",
    model_class="MistralForCausalLM",
    fields=with_defaults(
        FIELDS | {"sliding_window": ConfigKey("sliding_window", 4096)},
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    ),
)
