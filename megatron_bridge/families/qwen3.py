"""Qwen3's dense models: Qwen2 with a norm on each head's query and key, in place of the biases."""

from dataclasses import replace

from megatron_bridge.families.architecture import ConfigKey
from megatron_bridge.families.qwen2 import QWEN2

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    fields={**QWEN2.fields, "head_dim": ConfigKey("kv_channels", 128)},
    implied={"add_qkv_bias": False, "qk_layernorm": True},
    layer_modules={
        **QWEN2.layer_modules,
        "self_attention.q_layernorm": ("self_attn.q_norm",),
        "self_attention.k_layernorm": ("self_attn.k_norm",),
    },
)
