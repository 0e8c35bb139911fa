"""Gemma 2 (Gemma Team, 2024): GeGLU, norms around each branch, windows and soft-capping."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families import llama
from megatron_bridge.families.layer_patterns import read_windows, write_windows
from megatron_bridge.families.spec import ConfigKey


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    period = config.get("sliding_window_pattern", 2)
    usual = ((n + 1) % period != 0 for n in range(config["num_hidden_layers"]))
    divisor = config["query_pre_attn_scalar"]
    scale = {"softmax_scale": None if divisor == config["head_dim"] else math.pow(divisor, -0.5)}
    return llama.read_biases(config) | read_windows(config, usual) | scale


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    divisor = keys["softmax_scale"] ** -2 if keys["softmax_scale"] else keys["kv_channels"]
    fields = {
        "query_pre_attn_scalar": max(1, round(divisor)),  # transformers takes a whole number
        # transformers builds the window's mask even if no layer uses it.
        "sliding_window": keys["sliding_window"] or keys["max_position_embeddings"],
    }
    return fields | llama.write_biases(keys) | write_windows(keys)


GEMMA2 = replace(
    llama.LLAMA,
    name="gemma2",
    zero_centered_gamma=True,
    activation="gelu_tanh",
    scale_embeddings=True,
    defaults={
        "norm_placement": "sandwich",
        "sliding_window": 4096,
        "window_attn_skip_freq": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    model_type="gemma2",
    model_class="Gemma2ForCausalLM",
    fields={
        **llama.with_defaults(
            llama.FIELDS | llama.ATTENTION_BIAS,
            num_hidden_layers=26,
            hidden_size=2304,
            intermediate_size=9216,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=256,
            max_position_embeddings=8192,
            vocab_size=256000,
            tie_word_embeddings=True,
        ),
        "sliding_window": ConfigKey("sliding_window", 4096),
        "layer_types": ConfigKey(None, None),
        "query_pre_attn_scalar": ConfigKey(None, 256),
        "attn_logit_softcapping": ConfigKey("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": ConfigKey("final_logit_softcapping", 30.0),
    },
    only={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (None, False),
        "partial_rotary_factor": (1.0, None),
    },
    irrelevant=("cache_implementation", "hidden_act", "sliding_window_size"),
    read_config=_read,
    write_config=_write,
    layer_modules={
        **llama.LLAMA.layer_modules,
        "post_attention_layernorm": "post_attention_layernorm",
        "pre_mlp_layernorm": "pre_feedforward_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    },
)
