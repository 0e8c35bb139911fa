"""Translates a recipe into Megatron's `TransformerConfig`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine import low_precision
from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.kernels.choice import ConfigWithKernels, Kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _squared_relu(values: torch.Tensor) -> torch.Tensor:
    """Megatron's own is compiled on its first call, which on a CPU needs a C++ compiler."""
    return F.relu(values).square()


_ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": _squared_relu,
}


def _leave_unset(weight: torch.Tensor) -> None:
    """Megatron's initial values depend on the layout. Its caller still sets the TP attributes."""


def _uneven_layout(parallel: ParallelConfig) -> list[list[str]] | None:
    if parallel.layers_per_chunk is None or parallel.pp == 1:
        return None
    chunks = [["decoder"] * count for count in parallel.layers_per_chunk]
    return [["embedding", *chunks[0]], *chunks[1:-1], [*chunks[-1], "loss"]]


def _attention_settings(model: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "softmax_scale": model.attention_scale,
        "attn_logit_softcapping": model.attn_logit_softcapping,
    }
    if model.sliding_window and not model.is_encoder:
        windowed = [int(model.window_of(n) is not None) for n in range(model.num_layers)]
        settings["window_size"] = model.sliding_window - 1, 0
        settings["window_attn_skip_freq"] = None if all(windowed) else windowed
    if model.no_rope_freq:
        settings["no_rope_freq"] = [int(model.rope_of(n) is None) for n in range(model.num_layers)]
    return settings


def _expert_settings(moe: MoEConfig, ffn_size: int) -> dict[str, Any]:
    pattern = moe.layer_freq
    return {
        "num_moe_experts": moe.num_experts,
        "moe_router_topk": moe.router_topk,
        "moe_ffn_hidden_size": moe.ffn_hidden_size or ffn_size,
        "moe_shared_expert_intermediate_size": moe.shared_expert_intermediate_size,
        "moe_shared_expert_gate": moe.shared_expert_gate,
        "moe_layer_freq": list(pattern) if isinstance(pattern, tuple) else pattern,
        # Megatron refuses a softmax over one choice. `GeneralRouter` does not read this.
        "moe_router_pre_softmax": moe.keeps_scores or moe.router_topk == 1,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",  # `MoEAuxLoss` adds the load-balancing loss
    }


def transformer_config(
    recipe: Recipe, precision: Precision, kernels: Kernels | None = None
) -> ConfigWithKernels:
    settings, parallel, dtype = recipe.model, recipe.parallel, precision.dtype
    family = settings.traits
    whole_layers: dict[str, Any] = {"recompute_method": "uniform", "recompute_num_layers": 1}
    return ConfigWithKernels(
        kernels=kernels or Kernels(),
        num_layers=settings.num_layers,
        hidden_size=settings.hidden_size,
        ffn_hidden_size=settings.ffn_size,
        num_attention_heads=settings.num_attention_heads,
        num_query_groups=settings.query_groups,
        kv_channels=settings.head_size,
        # Megatron all-reduces these norms' gradients by their name, which a user's part may share.
        qk_layernorm=settings.qk_layernorm and "attention" not in settings.parts,
        normalization=family.normalization,
        layernorm_zero_centered_gamma=family.zero_centered_gamma,
        layernorm_epsilon=settings.norm_epsilon,
        activation_func=_ACTIVATIONS[family.activation],
        gated_linear_unit=family.gated_linear_unit,
        add_bias_linear=settings.has_mlp_bias,
        add_qkv_bias=settings.add_qkv_bias,
        **_attention_settings(settings),
        final_logit_softcapping=settings.final_logit_softcapping,
        hidden_dropout=settings.dropout,
        attention_dropout=settings.dropout,
        init_method=_leave_unset,
        output_layer_init_method=_leave_unset,
        embedding_init_method=_leave_unset,
        params_dtype=DTYPES[dtype],
        pipeline_dtype=DTYPES[dtype],
        bf16=dtype == "bf16",
        fp16=dtype == "fp16",
        **low_precision.transformer_options(precision, parallel),
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        pipeline_model_parallel_layout=_uneven_layout(parallel),
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        sequence_parallel=parallel.sequence_parallel and parallel.tp > 1,
        **({} if settings.moe is None else _expert_settings(settings.moe, settings.ffn_size)),
        calculate_per_token_loss=True,
        recompute_granularity=settings.recompute_granularity,
        recompute_modules=list(settings.recompute_modules or ["core_attn"]),
        **(whole_layers if settings.recompute_granularity == "full" else {}),
        **versions.pipeline_options(interleaved=parallel.vpp > 1),
    )
