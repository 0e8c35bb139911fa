"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from megatron_bridge.families.architecture import ConfigKey
from megatron_bridge.families.llama import LLAMA

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    fields={
        **LLAMA.fields,
        "intermediate_size": ConfigKey("ffn_hidden_size", 14336),
        "num_key_value_heads": ConfigKey("num_query_groups", 8),
        "max_position_embeddings": ConfigKey("max_position_embeddings", 131072),
        "sliding_window": ConfigKey("sliding_window", 4096),
    },
    implied={"add_qkv_bias": False, "qk_layernorm": False},
)
