"""DeepSeek-V3 and R1 (DeepSeek-AI, 2024): latent attention, and sigmoid routing with biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families import llama
from megatron_bridge.families.layer_patterns import moe_layers
from megatron_bridge.families.spec import ConfigKey

_MLA, _SHARED = "multi_latent_attention", "mlp.shared_experts"
_FIELDS = llama.with_defaults(
    llama.FIELDS,
    num_hidden_layers=61,
    hidden_size=7168,
    intermediate_size=18432,
    num_attention_heads=128,
    num_key_value_heads=128,
    max_position_embeddings=4096,
    vocab_size=129280,
)
del _FIELDS["head_dim"]  # transformers overwrites it with `qk_rope_head_dim`


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    layers, dense = range(config["num_hidden_layers"]), config["first_k_dense_replace"]
    shared = config["n_shared_experts"] * config["moe_intermediate_size"]
    return moe_layers([int(n >= dense) for n in layers]) | {
        "moe.router_pre_softmax": not config["norm_topk_prob"],
        "moe.shared_expert_intermediate_size": shared or None,
    }


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    shared = keys["moe.shared_expert_intermediate_size"] or 0
    # transformers' router needs two experts in a group. With fewer, the keys then differ.
    has_pairs = keys["moe.num_experts"] >= 2 * (groups := keys["moe.router_num_groups"] or 1)
    return {
        "first_k_dense_replace": keys["moe.layer_freq"].index(1),
        "norm_topk_prob": not keys["moe.router_pre_softmax"],
        # transformers' model always has a shared expert.
        "n_shared_experts": max(1, shared // keys["moe.ffn_hidden_size"]),
        "n_group": groups if has_pairs else 1,
        "topk_group": (keys["moe.router_group_topk"] or 1) if has_pairs else 1,
        "num_nextn_predict_layers": 0,
    }


DEEPSEEK_V3 = replace(
    llama.LLAMA,
    name="deepseek_v3",
    defaults={
        f"{_MLA}.rotary_interleaved": True,
        "moe.num_experts": 256,
        "moe.router_topk": 8,
        "moe.router_score_function": "sigmoid",
        "moe.router_enable_expert_bias": True,
        "moe.aux_loss_coeff": 1e-4,
    },
    model_type="deepseek_v3",
    model_class="DeepseekV3ForCausalLM",
    fields={
        **_FIELDS,
        "q_lora_rank": ConfigKey(f"{_MLA}.q_lora_rank", 1536),
        "kv_lora_rank": ConfigKey(f"{_MLA}.kv_lora_rank", 512),
        "qk_nope_head_dim": ConfigKey(f"{_MLA}.qk_head_dim", 128),
        "qk_rope_head_dim": ConfigKey(f"{_MLA}.qk_pos_emb_head_dim", 64),
        "v_head_dim": ConfigKey(f"{_MLA}.v_head_dim", 128),
        "rope_interleave": ConfigKey(f"{_MLA}.rotary_interleaved", True),
        "n_routed_experts": ConfigKey("moe.num_experts", 256),
        "num_experts_per_tok": ConfigKey("moe.router_topk", 8),
        "moe_intermediate_size": ConfigKey("moe.ffn_hidden_size", 2048),
        "n_group": ConfigKey("moe.router_num_groups", 8),
        "topk_group": ConfigKey("moe.router_group_topk", 4),
        "routed_scaling_factor": ConfigKey("moe.router_topk_scaling_factor", 2.5),
        "n_shared_experts": ConfigKey(None, 1),
        "first_k_dense_replace": ConfigKey(None, 3),
        "norm_topk_prob": ConfigKey(None, True),
        "num_nextn_predict_layers": ConfigKey(None, 1),
    },
    only={
        **llama.LLAMA.only,
        "moe_layer_freq": (1,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    },
    # `auto_map` names the publisher's own code for the same model, which is not needed.
    irrelevant=(
        *("auto_map", "aux_loss_alpha", "seq_aux", "ep_size", "pretraining_tp"),
        *("head_dim", "qk_head_dim", "num_mtp_layers"),
    ),
    read_config=_read,
    write_config=_write,
    layer_modules={
        **llama.LLAMA.layer_modules,
        **llama.EXPERTS,
        "self_attention.linear_q_proj": "self_attn.q_proj",
        "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
        "self_attention.q_layernorm": "self_attn.q_a_layernorm",
        "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
        "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
        "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
        "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
        "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
        f"{_SHARED}.linear_fc1": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
        f"{_SHARED}.linear_fc2": f"{_SHARED}.down_proj",
    },
    left_out={
        **llama.LLAMA.left_out,
        r"^model\.layers\.{num_layers}\.": "the multi-token prediction (MTP) layer",
    },
)
