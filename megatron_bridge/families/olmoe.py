"""OLMoE (Muennighoff et al., 2024): QK-norm across all heads, and experts in every layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families import llama
from megatron_bridge.families.qwen3_moe import ROUTING, read_routing, write_routing


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    # transformers sizes this type's QK-norm as if the heads always divided the hidden size.
    head_size = keys["hidden_size"] // keys["num_attention_heads"]
    sizes = {"intermediate_size": keys["moe.ffn_hidden_size"], "head_dim": head_size}
    return write_routing(keys) | sizes


OLMOE = replace(
    llama.LLAMA,
    name="olmoe",
    defaults={
        "qk_layernorm": True,
        "qk_layernorm_across_heads": True,
        "moe.num_experts": 64,
        "moe.router_topk": 8,
        "moe.router_pre_softmax": True,
    },
    model_type="olmoe",
    model_class="OlmoeForCausalLM",
    fields=llama.with_defaults(
        llama.FIELDS | llama.ATTENTION_BIAS | ROUTING,
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=2048,
        num_attention_heads=16,
        max_position_embeddings=4096,
        vocab_size=50304,
        rms_norm_eps=1e-5,
        num_experts=64,
        router_aux_loss_coef=0.01,
    ),
    only={**llama.LLAMA.only, "clip_qkv": (None,)},
    read_config=read_routing,
    write_config=_write,
    layer_modules={**llama.LLAMA.layer_modules, **llama.QK_NORMS, **llama.EXPERTS},
)
