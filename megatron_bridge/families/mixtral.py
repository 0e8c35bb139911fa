"""Mixtral (Jiang et al., 2024): Mistral with experts in every layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families.llama import with_defaults
from megatron_bridge.families.mistral import MISTRAL
from megatron_bridge.families.spec import ConfigKey

_EXPERT = "block_sparse_moe.experts.{expert}"


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"moe.router_pre_softmax": False}


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {"intermediate_size": keys["moe.ffn_hidden_size"]}


MIXTRAL = replace(
    MISTRAL,
    name="mixtral",
    defaults={"moe.num_experts": 8},
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    fields={
        **with_defaults(MISTRAL.fields, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None),
        "num_local_experts": ConfigKey("moe.num_experts", 8),
        "num_experts_per_tok": ConfigKey("moe.router_topk", 2),
        "router_aux_loss_coef": ConfigKey("moe.aux_loss_coeff", 0.001),
    },
    only={**MISTRAL.only, "router_jitter_noise": (0.0,)},
    read_config=_read,
    write_config=_write,
    layer_modules={
        **MISTRAL.layer_modules,
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.{expert}.linear_fc1": (f"{_EXPERT}.w1", f"{_EXPERT}.w3"),
        "mlp.experts.{expert}.linear_fc2": f"{_EXPERT}.w2",
    },
    renames={
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.up_proj\.": ".w3.",
        r"\.down_proj\.": ".w2.",
    },
)
