"""ESM-2 (Lin et al., 2023), an encoder of proteins."""

from megatron_bridge.families.spec import ConfigKey, Family

ESM2 = Family(
    name="esm2",
    normalization="LayerNorm",
    activation="gelu",
    gated_linear_unit=False,
    is_encoder=True,
    defaults={"add_bias_linear": True},
    model_type="esm",
    model_class="EsmForMaskedLM",
    fields={
        "num_hidden_layers": ConfigKey("num_layers", 12),
        "hidden_size": ConfigKey("hidden_size", 768),
        "intermediate_size": ConfigKey("ffn_hidden_size", 3072),
        "num_attention_heads": ConfigKey("num_attention_heads", 12),
        "max_position_embeddings": ConfigKey("max_position_embeddings", 1026),
        "vocab_size": ConfigKey("vocab_size", None),
        "tie_word_embeddings": ConfigKey("tie_embeddings", True),
        "layer_norm_eps": ConfigKey("norm_epsilon", 1e-12),
        "rope_theta": ConfigKey("rotary_base", 10000.0),
        "token_dropout": ConfigKey("token_dropout", False),
        "mask_token_id": ConfigKey("mask_token_id", None),
        "initializer_range": ConfigKey("init_method_std", 0.02),
    },
    only={
        "emb_layer_norm_before": (None, False),
        "esmfold_config": (None,),
        "hidden_act": ("gelu",),
        "is_causal": (False,),
        "is_decoder": (False, None),
        "is_folding_model": (False, None),
    },
    required={"position_embedding_type": "rotary"},
    irrelevant=("classifier_dropout", "vocab_list"),
    dropouts=("attention_probs_dropout_prob", "hidden_dropout_prob"),
    modules={
        "embedding.word_embeddings": "esm.embeddings.word_embeddings",
        "decoder.final_layernorm": "esm.encoder.emb_layer_norm_after",
        "lm_head.dense": "lm_head.dense",
        "lm_head.layer_norm": "lm_head.layer_norm",
        "output_layer.weight": "lm_head.decoder.weight",
        "output_layer.bias": "lm_head.bias",
    },
    layer_prefix="esm.encoder.layer",
    layer_modules={
        "input_layernorm": "attention.LayerNorm",
        "self_attention.linear_qkv": (
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
        ),
        "self_attention.linear_proj": "attention.output.dense",
        "pre_mlp_layernorm": "LayerNorm",
        "mlp.linear_fc1": "intermediate.dense",
        "mlp.linear_fc2": "output.dense",
    },
    # transformers reads both spellings, and some of its releases write the old ones.
    renames={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    left_out={
        r"\.(inv_freq|position_ids|position_embeddings\.weight)$": None,
        r"\.contact_head\.regression\.": None,
    },
    _frequencies="attention.self.rotary_embeddings.inv_freq",
)
