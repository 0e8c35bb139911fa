"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value."""

from dataclasses import replace

from megatron_bridge.families.architecture import ConfigKey
from megatron_bridge.families.llama import LLAMA

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    fields={
        **LLAMA.fields,
        "intermediate_size": ConfigKey("ffn_hidden_size", 22016),
        "num_key_value_heads": ConfigKey("num_query_groups", 32),
        "max_position_embeddings": ConfigKey("max_position_embeddings", 32768),
        "vocab_size": ConfigKey("vocab_size", 151936),
        "sliding_window": ConfigKey("sliding_window", 4096),
    },
    implied={"add_qkv_bias": True, "qk_layernorm": False},
    only={**LLAMA.only, "use_mrope": (False,)},
    chooses_window_layers=True,
)
