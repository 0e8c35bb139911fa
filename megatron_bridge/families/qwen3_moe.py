"""Qwen3's MoE models (Yang et al., 2025): many small experts, and no shared one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families import llama
from megatron_bridge.families.layer_patterns import read_sparse_layers, write_sparse_layers
from megatron_bridge.families.qwen3 import QWEN3
from megatron_bridge.families.spec import ConfigKey

ROUTING = {
    "num_experts": ConfigKey("moe.num_experts", 128),
    "num_experts_per_tok": ConfigKey("moe.router_topk", 8),
    "router_aux_loss_coef": ConfigKey("moe.aux_loss_coeff", 0.001),
    "norm_topk_prob": ConfigKey(None, False),
}
SPARSE_LAYERS = {
    "moe_intermediate_size": ConfigKey("moe.ffn_hidden_size", 768),
    "decoder_sparse_step": ConfigKey(None, 1),
    "mlp_only_layers": ConfigKey(None, None),
}


def read_routing(config: Mapping[str, Any]) -> dict[str, Any]:
    return llama.read_biases(config) | {"moe.router_pre_softmax": not config["norm_topk_prob"]}


def write_routing(keys: Mapping[str, Any]) -> dict[str, Any]:
    return llama.write_biases(keys) | {"norm_topk_prob": not keys["moe.router_pre_softmax"]}


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = {
        "sliding_window": config["sliding_window"] if config["use_sliding_window"] else None,
        "moe.num_experts": config["num_local_experts"] or config["num_experts"],
    }
    return keys | read_routing(config) | read_sparse_layers(config)


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    window = {"use_sliding_window": keys["sliding_window"] is not None}
    return window | write_routing(keys) | write_sparse_layers(keys)


QWEN3_MOE = replace(
    QWEN3,
    name="qwen3_moe",
    defaults={"qk_layernorm": True, "moe.num_experts": 128, "moe.router_topk": 8},
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    fields={
        **llama.with_defaults(
            llama.FIELDS | llama.ATTENTION_BIAS | ROUTING | SPARSE_LAYERS,
            num_hidden_layers=24,
            hidden_size=2048,
            intermediate_size=6144,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            vocab_size=151936,
        ),
        "num_local_experts": ConfigKey(None, None),  # transformers 5's name for `num_experts`
        "sliding_window": ConfigKey("sliding_window", 4096),
        "use_sliding_window": ConfigKey(None, False),
    },
    only={
        **QWEN3.only,
        "qkv_bias": (False,),
        "use_qk_norm": (True,),
        "shared_expert_intermediate_size": (0,),
    },
    irrelevant=("max_window_layers",),
    read_config=_read,
    write_config=_write,
    layer_modules={**QWEN3.layer_modules, **llama.EXPERTS},
)
