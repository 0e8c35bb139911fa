"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from megatron_bridge.families.architecture import Key
from megatron_bridge.families.llama import LLAMA

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    fields={
        **LLAMA.fields,
        "intermediate_size": Key("ffn_hidden_size", 14336),
        "num_key_value_heads": Key("num_query_groups", 8),
        "max_position_embeddings": Key("max_position_embeddings", 131072),
        "sliding_window": Key("sliding_window", 4096),
    },
    implied={"add_qkv_bias": False, "qk_layernorm": False},
)
