"""OLMo 2 (Team OLMo, 2025): norms after the branches, and QK-norm across all heads."""

from dataclasses import replace

from megatron_bridge.families.llama import ATTENTION_BIAS, FIELDS, LLAMA, QK_NORMS, with_defaults

OLMO2 = replace(
    LLAMA,
    name="olmo2",
    defaults={"norm_placement": "post", "qk_layernorm": True, "qk_layernorm_across_heads": True},
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    fields=with_defaults(FIELDS | ATTENTION_BIAS, vocab_size=50304, rms_norm_eps=1e-5),
    layer_modules={
        **LLAMA.layer_modules,
        **QK_NORMS,
        "post_attention_layernorm": "post_attention_layernorm",
        "post_mlp_layernorm": "post_feedforward_layernorm",
    },
)
