"""Arcee's AFM: Llama with a squared ReLU in place of SwiGLU. This file is the whole family."""

from dataclasses import replace

from megatron_bridge.families import LLAMA, ConfigKey

ARCEE = replace(
    LLAMA,
    name="arcee",
    # What it computes.
    activation="squared_relu",
    gated_linear_unit=False,
    # How transformers describes it: the fields and tensors that differ from Llama's.
    model_type="arcee",
    model_class="ArceeForCausalLM",
    fields={
        **LLAMA.fields,
        "hidden_size": ConfigKey("hidden_size", 2560),
        "intermediate_size": ConfigKey("ffn_hidden_size", 18432),
        "max_position_embeddings": ConfigKey("max_position_embeddings", 4096),
        "rms_norm_eps": ConfigKey("norm_epsilon", 1e-5),
    },
    only={**LLAMA.only, "hidden_act": ("relu2",)},
    layer_modules={**LLAMA.layer_modules, "mlp.linear_fc1": "mlp.up_proj"},
)
