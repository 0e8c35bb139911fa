"""The fields of published models' config.json, in the spellings that their publishers use."""


def sizes(layers, hidden, ffn, heads, groups, vocabulary, **others):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocabulary,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "torch_dtype": "bfloat16",
        "use_cache": True,
    } | others


def multimodal(**text):
    """Google leaves out the fields that have their default."""
    scaling = {"factor": 8.0, "rope_type": "linear"}
    text |= {"model_type": "gemma3_text", "rope_scaling": scaling, "sliding_window": 1024}
    vision = {"model_type": "siglip_vision_model", "hidden_size": 1152, "num_attention_heads": 16}
    images = {"boi_token_index": 255999, "mm_tokens_per_image": 256, "vision_config": vision}
    return {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text} | images


PLAIN = {"hidden_act": "silu", "tie_word_embeddings": False, "rope_scaling": None}
MIXTRAL = {
    "model_type": "mixtral",
    "hidden_act": "silu",
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.02,
    "rope_theta": 1e6,
    "sliding_window": None,
}
QWEN_MOE = PLAIN | {
    "decoder_sparse_step": 1,
    "output_router_logits": False,
    "router_aux_loss_coef": 0.001,
    "rope_theta": 1e6,
    "use_sliding_window": False,
}
QWEN3_MOE = QWEN_MOE | {
    "model_type": "qwen3_moe",
    "attention_bias": False,
    "head_dim": 128,
    "max_window_layers": 48,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "sliding_window": None,
}
OLMO2 = PLAIN | {"model_type": "olmo2", "attention_bias": False, "rope_theta": 500000}
GEMMA = {
    "attention_bias": False,
    "cache_implementation": "hybrid",
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
}
GEMMA2 = GEMMA | {
    "model_type": "gemma2",
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "hidden_act": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "sliding_window_size": 4096,
}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "max_position_embeddings": 32768,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": 512,
}
DEEPSEEK = PLAIN | {
    "model_type": "deepseek_v3",
    "attention_bias": False,
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 1,
    "pretraining_tp": 1,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
    "rope_theta": 10000,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "seq_aux": True,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "v_head_dim": 128,
}
SMOLLM3 = PLAIN | {
    "model_type": "smollm3",
    "attention_bias": False,
    "layer_types": ["full_attention"] * 36,
    "max_position_embeddings": 65536,
    "max_window_layers": 28,
    "mlp_bias": False,
    "no_rope_layer_interval": 4,
    "no_rope_layers": [1, 1, 1, 0] * 9,
    "pretraining_tp": 2,
    "rope_theta": 5e6,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}
LONG_QWEN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

PUBLISHED = {
    "Mixtral-8x7B": sizes(32, 4096, 14336, 32, 8, 32000, **MIXTRAL),
    "Mixtral-8x22B": sizes(56, 6144, 16384, 48, 8, 32000, **MIXTRAL),
    "Qwen1.5-MoE-A2.7B": sizes(24, 2048, 5632, 16, 16, 151936, **QWEN_MOE)
    | {"model_type": "qwen2_moe", "num_experts": 60, "sliding_window": 32768},
    "Qwen2.5-7B, with YaRN": sizes(28, 3584, 18944, 28, 4, 152064, **PLAIN)
    | {"model_type": "qwen2", "rope_scaling": LONG_QWEN, "sliding_window": 131072},
    "Qwen3-30B-A3B": sizes(48, 2048, 6144, 32, 4, 151936, moe_intermediate_size=768, **QWEN3_MOE),
    "Qwen3-235B-A22B": sizes(94, 4096, 12288, 64, 4, 151936, **QWEN3_MOE)
    | {"moe_intermediate_size": 1536},
    "OLMoE-1B-7B": sizes(16, 2048, 1024, 16, 16, 50304, **PLAIN)
    | {"model_type": "olmoe", "clip_qkv": None, "norm_topk_prob": False, "num_experts": 64},
    "DeepSeek-V3": sizes(61, 7168, 18432, 128, 128, 129280, **DEEPSEEK),
    "gemma-2-2b": sizes(26, 2304, 9216, 8, 4, 256000, **GEMMA2),
    "gemma-2-27b": sizes(46, 4608, 36864, 32, 16, 256000, **GEMMA2)
    | {"head_dim": 128, "query_pre_attn_scalar": 144},
    "gemma-3-270m": sizes(18, 640, 2048, 4, 1, 262144, _sliding_window_pattern=6, **GEMMA3)
    | {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3},
    "gemma-3-1b": sizes(26, 1152, 6912, 4, 1, 262144, sliding_window_pattern=6, **GEMMA3),
    "gemma-3-4b": multimodal(num_hidden_layers=34, hidden_size=2560, intermediate_size=10240),
    "gemma-3-12b": multimodal(**sizes(48, 3840, 15360, 16, 8, 262208)),
    "gemma-3-27b": multimodal(
        **sizes(62, 5376, 21504, 32, 16, 262208, head_dim=128, query_pre_attn_scalar=168)
    ),
    "OLMo-2-1B": sizes(16, 2048, 8192, 16, 16, 100352, **OLMO2),
    "OLMo-2-7B": sizes(32, 4096, 11008, 32, 32, 100352, **OLMO2),
    "OLMo-2-13B": sizes(40, 5120, 13824, 40, 40, 100352, **OLMO2),
    "OLMo-2-32B": sizes(64, 5120, 27648, 40, 8, 100352, **OLMO2),
    "SmolLM3-3B": sizes(36, 2048, 11008, 16, 4, 128256, **SMOLLM3),
}
