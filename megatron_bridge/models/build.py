"""Builds this rank's chunks of the model that a recipe describes."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.model import RopeScaling
from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.shapes import VOCABULARY_MULTIPLE
from megatron_bridge.engine import low_precision
from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.choice import ConfigWithKernels, Kernels
from megatron_bridge.engine.kernels.selection import select_kernels
from megatron_bridge.engine.model.deferred_init import deferred_init
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.model.moe_aux_loss import MoEAuxLoss
from megatron_bridge.models.custom import build_custom_chunk
from megatron_bridge.models.family_traits import traits_of
from megatron_bridge.models.initial_weights import initialise
from megatron_bridge.models.layer_spec import block_spec

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_model(
    recipe: Recipe,
    vocab_size: int,
    precision: Precision,
    world: World,
    *,
    blank: bool = False,
    draw: Callable[[Shard], None] | None = None,
) -> Model:
    """A `blank` model has zeros for weights, for a caller that is about to load them all.

    `draw` initialises one shard, and defaults to `initialise`.
    """
    draw = draw or functools.partial(initialise, config=recipe.model, seed=recipe.seed)
    settings, ranks = recipe.model, world.ranks
    family = traits_of(settings)
    dtype = DTYPES[precision.dtype]
    kernels = select_kernels(recipe, dtype, world)
    config = _transformer_config(recipe, precision, kernels)
    is_custom = isinstance(settings, CustomModelConfig)
    multiple = VOCABULARY_MULTIPLE * ranks.tp_size
    chunks: list[Any] = []
    is_deferred = recipe.parallel.shard == "parameters" and world.groups.dp_cp.size() > 1
    for index in range(ranks.vpp_size):
        stage = index * ranks.pp_size + ranks.pp_rank
        layers = recipe.parallel.chunk_layers(settings.num_layers)[stage]
        has_experts = [settings.moe is not None and settings.moe.has_experts(n) for n in layers]
        arguments = {
            "config": config,
            "transformer_layer_spec": block_spec(
                config, has_experts, family.chunk.is_causal, is_custom=is_custom
            ),
            "vocab_size": math.ceil(vocab_size / multiple) * multiple,
            "max_sequence_length": settings.positions,
            "pre_process": stage == 0,
            "post_process": stage == ranks.pp_size * ranks.vpp_size - 1,
            "share_embeddings_and_output_weights": settings.tie_embeddings,
            "position_embedding_type": family.positions,
            "rotary_base": settings.rotary_base,
            "pg_collection": world.groups,
            "vp_stage": index if ranks.vpp_size > 1 else None,
        }
        if is_custom:
            chunks.append(build_custom_chunk(recipe, vocab_size, arguments, world))
        else:
            storage = deferred_init(dtype, world.device) if is_deferred else nullcontext()
            with world.constructing(), storage:
                chunk = family.chunk(**arguments, **family.options(settings))
            if stored := settings.stored_frequencies:
                chunk.rotary_pos_emb.inv_freq = torch.tensor(stored, device=world.device)
            if settings.rope_scaling is not None:
                rotary = chunk.rotary_pos_emb
                rotary.inv_freq = _scale_rope(rotary.inv_freq, settings.rope_scaling)
            chunks.append(chunk.to(world.device, dtype))
    model = Model(chunks, vocab_size, kernels, world)
    model.uses_all_parameters = not is_custom
    if settings.moe is not None:
        MoEAuxLoss(model, settings.moe).attach_to_routers()
    for shard in model.shards:
        if is_deferred:
            model.deferred_parameters[id(shard.parameter)] = shard
        elif blank:
            shard.parameter.detach().zero_()  # nothing is loaded into the vocabulary's padding
        elif not is_custom or (chunks[0].is_megatron and len(shard.shape) == 2):
            draw(shard)
    return model


def _leave_unset(weight: torch.Tensor) -> None:
    """Megatron's initial values depend on the layout. Its caller still sets the TP attributes."""


def _uneven_layout(parallel: ParallelConfig) -> list[list[str]] | None:
    if parallel.layers_per_chunk is None or parallel.pp == 1:
        return None
    chunks = [["decoder"] * count for count in parallel.layers_per_chunk]
    return [["embedding", *chunks[0]], *chunks[1:-1], [*chunks[-1], "loss"]]


def _expert_settings(moe: MoEConfig, ffn_size: int) -> dict[str, Any]:
    return {
        "num_moe_experts": moe.num_experts,
        "moe_router_topk": moe.router_topk,
        "moe_ffn_hidden_size": moe.ffn_hidden_size or ffn_size,
        "moe_shared_expert_intermediate_size": moe.shared_expert_intermediate_size,
        "moe_layer_freq": moe.layer_freq,
        # A softmax over one choice would be constant, and leave the router without a gradient.
        "moe_router_pre_softmax": moe.router_topk == 1,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",  # `MoEAuxLoss` adds the load-balancing loss
    }


def _transformer_config(
    recipe: Recipe, precision: Precision, kernels: Kernels | None = None
) -> ConfigWithKernels:
    settings, parallel, dtype = recipe.model, recipe.parallel, precision.dtype
    family = traits_of(settings)
    whole_layers = {"recompute_method": "uniform", "recompute_num_layers": 1}
    return ConfigWithKernels(
        kernels=kernels or Kernels(),
        num_layers=settings.num_layers,
        hidden_size=settings.hidden_size,
        ffn_hidden_size=settings.ffn_size,
        num_attention_heads=settings.num_attention_heads,
        num_query_groups=settings.query_groups,
        kv_channels=settings.head_size,
        qk_layernorm=settings.qk_layernorm,
        normalization=family.normalization,
        layernorm_epsilon=settings.norm_epsilon,
        activation_func=family.activation,
        gated_linear_unit=family.gated,
        add_bias_linear=family.biases,
        add_qkv_bias=settings.add_qkv_bias,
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


def _scale_rope(frequencies: torch.Tensor, scaling: RopeScaling) -> torch.Tensor:
    """Linear or Llama 3 RoPE scaling. Megatron's own option lets only one constant be set."""
    slowed = frequencies / scaling.factor
    if scaling.rope_type == "linear":
        return slowed
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    return slowed.lerp(frequencies, ((turns - low) / (high - low)).clamp(0, 1))
