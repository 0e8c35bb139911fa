"""GPT-2 (Radford et al., 2019) and DistilGPT2."""

from megatron_bridge.families.spec import ConfigKey, Family

GPT = Family(
    name="gpt",
    normalization="LayerNorm",
    position_embedding_type="learned_absolute",
    activation="gelu_tanh",
    gated_linear_unit=False,
    defaults={"add_bias_linear": True},
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    fields={
        "n_layer": ConfigKey("num_layers", 12),
        "n_embd": ConfigKey("hidden_size", 768),
        "n_inner": ConfigKey("ffn_hidden_size", None),
        "n_head": ConfigKey("num_attention_heads", 12),
        "n_positions": ConfigKey("max_position_embeddings", 1024),
        "vocab_size": ConfigKey("vocab_size", 50257),
        "tie_word_embeddings": ConfigKey("tie_embeddings", True),
        "layer_norm_epsilon": ConfigKey("norm_epsilon", 1e-5),
        "initializer_range": ConfigKey("init_method_std", 0.02),
    },
    only={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    irrelevant=(
        "n_ctx",
        "n_special",
        "predict_special_tokens",
        "reorder_and_upcast_attn",
        "summary_activation",
        "summary_first_dropout",
        "summary_proj_to_labels",
        "summary_type",
        "summary_use_proj",
    ),
    dropouts=("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    modules={
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
    },
    layer_prefix="transformer.h",
    layer_modules={
        "input_layernorm": "ln_1",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "pre_mlp_layernorm": "ln_2",
        "mlp.linear_fc1": "mlp.c_fc",
        "mlp.linear_fc2": "mlp.c_proj",
    },
    transposed=True,
    left_out={r"\.attn\.(masked_)?bias$": None},
)
