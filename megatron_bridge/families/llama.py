"""Llama 2 and 3, and models of their type such as SmolLM2."""

from megatron_bridge.families.architecture import Architecture, ConfigKey

LLAMA = Architecture(
    model_type="llama",
    model_class="LlamaForCausalLM",
    family="llama",
    fields={
        "num_hidden_layers": ConfigKey("num_layers", 32),
        "hidden_size": ConfigKey("hidden_size", 4096),
        "intermediate_size": ConfigKey("ffn_hidden_size", 11008),
        "num_attention_heads": ConfigKey("num_attention_heads", 32),
        "num_key_value_heads": ConfigKey("num_query_groups", None),
        "head_dim": ConfigKey("kv_channels", None),
        "max_position_embeddings": ConfigKey("max_position_embeddings", 2048),
        "vocab_size": ConfigKey("vocab_size", 32000),
        "tie_word_embeddings": ConfigKey("tie_embeddings", False),
        "rms_norm_eps": ConfigKey("norm_epsilon", 1e-6),
        "rope_theta": ConfigKey("rotary_base", 10000.0),
        "rope_scaling": ConfigKey("rope_scaling", None),
        "initializer_range": ConfigKey("init_method_std", 0.02),
    },
    implied={"add_qkv_bias": False, "qk_layernorm": False, "sliding_window": None},
    only={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1.0, None),
        "rope_interleaved": (False,),
    },
    irrelevant=("is_llama_config", "pretraining_tp"),
    dropouts=("attention_dropout",),
    body="model",
    modules={"embedding.word_embeddings": "embed_tokens", "decoder.final_layernorm": "norm"},
    layers="layers",
    layer_modules={
        "input_layernorm": ("input_layernorm",),
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.linear_proj": ("self_attn.o_proj",),
        "pre_mlp_layernorm": ("post_attention_layernorm",),
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": ("mlp.down_proj",),
    },
    buffers=(".rotary_emb.inv_freq",),
)
