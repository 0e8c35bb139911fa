"""Llama 2 and 3 (Touvron et al., 2023), and models of their type such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from megatron_bridge.families.spec import ConfigKey, Family

FIELDS = {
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
}
ATTENTION_BIAS = {"attention_bias": ConfigKey(None, False)}
MLP_BIAS = {"mlp_bias": ConfigKey(None, False)}
QK_NORMS = {
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
}
EXPERTS: dict[str, str | tuple[str, ...]] = {
    "mlp.router": "mlp.gate",
    "mlp.experts.{expert}.linear_fc1": (
        "mlp.experts.{expert}.gate_proj",
        "mlp.experts.{expert}.up_proj",
    ),
    "mlp.experts.{expert}.linear_fc2": "mlp.experts.{expert}.down_proj",
}


def with_defaults(fields: Mapping[str, ConfigKey], **defaults: Any) -> dict[str, ConfigKey]:
    """The same fields, for a type whose config has other defaults."""
    return {
        name: key._replace(default=defaults.get(name, key.default)) for name, key in fields.items()
    }


def read_biases(config: Mapping[str, Any]) -> dict[str, Any]:
    attention, mlp = config.get("attention_bias"), config.get("mlp_bias")
    if bool(attention) == bool(mlp):
        return {"add_bias_linear": bool(attention)}
    return {"add_bias_linear": "attention" if attention else "mlp"}


def write_biases(keys: Mapping[str, Any]) -> dict[str, Any]:
    """An export leaves out the one that is not among the family's fields."""
    where = keys["add_bias_linear"]
    return {"attention_bias": where in (True, "attention"), "mlp_bias": where in (True, "mlp")}


LLAMA = Family(
    name="llama",
    model_type="llama",
    model_class="LlamaForCausalLM",
    fields=FIELDS | ATTENTION_BIAS | MLP_BIAS,
    only={
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1.0, None),
        "rope_interleaved": (False,),
    },
    irrelevant=("is_llama_config", "pretraining_tp"),
    dropouts=("attention_dropout",),
    read_config=read_biases,
    write_config=write_biases,
    modules={
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    },
    layer_modules={
        "input_layernorm": "input_layernorm",
        "self_attention.linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attention.linear_proj": "self_attn.o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "mlp.linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.linear_fc2": "mlp.down_proj",
    },
    left_out={r"\.rotary_emb\.inv_freq$": None},
)
"""Llama: RMSNorm, SwiGLU and RoPE, with the names that most of transformers' models share."""
