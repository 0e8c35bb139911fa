"""Qwen3 (Yang et al., 2025): Qwen2 with QK-norm in place of the biases."""

from dataclasses import replace

from megatron_bridge.families.llama import ATTENTION_BIAS, QK_NORMS, with_defaults
from megatron_bridge.families.qwen2 import QWEN2

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    defaults={"qk_layernorm": True},
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    fields=with_defaults({**QWEN2.fields, **ATTENTION_BIAS}, head_dim=128),
    layer_modules={**QWEN2.layer_modules, **QK_NORMS},
)
