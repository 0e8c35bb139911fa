"""Qwen1.5-MoE and Qwen2's MoE model (Yang et al., 2024), which have a gated shared expert."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families import layer_patterns as patterns
from megatron_bridge.families.llama import EXPERTS, with_defaults
from megatron_bridge.families.qwen2 import QWEN2
from megatron_bridge.families.qwen3_moe import ROUTING, SPARSE_LAYERS, read_routing, write_routing
from megatron_bridge.families.spec import ConfigKey

_SHARED = "mlp.shared_expert"


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    usual = (n % 2 == 0 and n < config["max_window_layers"] for n in layers)
    windows = patterns.read_windows(config, usual)
    return read_routing(config) | patterns.read_sparse_layers(config) | windows


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {**QWEN2.write_config(keys), **write_routing(keys), **patterns.write_sparse_layers(keys)}


QWEN2_MOE = replace(
    QWEN2,
    name="qwen2_moe",
    defaults={
        "add_qkv_bias": True,
        "moe.num_experts": 60,
        "moe.router_topk": 4,
        "moe.router_pre_softmax": True,
        "moe.shared_expert_intermediate_size": 5632,
        "moe.shared_expert_gate": True,
    },
    model_type="qwen2_moe",
    model_class="Qwen2MoeForCausalLM",
    fields={
        **with_defaults(
            {**QWEN2.fields, **ROUTING, **SPARSE_LAYERS},
            num_hidden_layers=24,
            hidden_size=2048,
            intermediate_size=5632,
            num_attention_heads=16,
            num_key_value_heads=16,
            num_experts=60,
            num_experts_per_tok=4,
            moe_intermediate_size=1408,
        ),
        "qkv_bias": ConfigKey("add_qkv_bias", True),
        "shared_expert_intermediate_size": ConfigKey("moe.shared_expert_intermediate_size", 5632),
    },
    read_config=_read,
    write_config=_write,
    layer_modules={
        **QWEN2.layer_modules,
        **EXPERTS,
        "mlp.shared_experts.linear_fc1": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
        "mlp.shared_experts.linear_fc2": f"{_SHARED}.down_proj",
        "mlp.shared_experts.gate_weight": f"{_SHARED}_gate.weight",
    },
)
