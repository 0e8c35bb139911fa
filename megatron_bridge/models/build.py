"""Builds this rank's chunks of the model that a recipe describes."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.shapes import VOCABULARY_MULTIPLE
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.choice import ConfigWithKernels
from megatron_bridge.engine.kernels.selection import select_kernels
from megatron_bridge.engine.model.chunk import Chunk
from megatron_bridge.engine.model.deferred_init import OWN_VALUES, deferred_init
from megatron_bridge.engine.model.esm2_chunk import EncoderChunk
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.model.moe_aux_loss import MoEAuxLoss
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.models.custom import build_custom_chunk
from megatron_bridge.models.custom_checks import check_settings_apply
from megatron_bridge.models.initial_weights import initialise
from megatron_bridge.models.layer_spec import LayerSpecs
from megatron_bridge.models.megatron_config import DTYPES, transformer_config
from megatron_bridge.models.part_checks import adapt_parts_to_layout
from megatron_bridge.models.rope import set_frequencies
from megatron_bridge.models.transformers_chunk import build_transformers_chunk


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
    settings, dtype = recipe.model, DTYPES[precision.dtype]
    kernels = select_kernels(recipe, dtype, world)
    config = transformer_config(recipe, precision, kernels)
    is_deferred = recipe.parallel.shard == "parameters" and world.groups.dp_cp.size() > 1
    chunks: list[Any] = []
    for index in range(world.ranks.vpp_size):
        if isinstance(settings, TransformersModelConfig):
            chunks.append(build_transformers_chunk(recipe, vocab_size, config, world, is_deferred))
            continue
        arguments = _chunk_arguments(recipe, vocab_size, config, world, index)
        if not settings.is_built_in:
            chunks.append(build_custom_chunk(recipe, vocab_size, arguments, world))
            continue
        storage = deferred_init(dtype, world.device) if is_deferred else nullcontext()
        with world.constructing(), storage, _without_megatrons_suffix():
            chunk = _built_in_chunk(settings, arguments)
        set_frequencies(chunk, settings, world.device)
        chunks.append(chunk.to(world.device, dtype))
    if type(settings) is CustomModelConfig:
        check_settings_apply(chunks, settings, config, world)
    if settings.parts:
        adapt_parts_to_layout(chunks, recipe, world)
    model = Model(chunks, vocab_size, kernels, world)
    model.uses_all_parameters = settings.is_built_in and not settings.parts
    if settings.moe is not None:
        MoEAuxLoss(model, settings.moe).attach_to_routers()
    for shard in model.shards:
        if vars(shard.parameter).get(OWN_VALUES):
            continue
        if is_deferred:
            model.deferred_parameters[id(shard.parameter)] = shard
        elif blank:
            shard.parameter.detach().zero_()  # nothing is loaded into the vocabulary's padding
        elif settings.is_built_in or (chunks[0].is_megatron and len(shard.shape) == 2):
            draw(shard)
    return model


def _chunk_arguments(
    recipe: Recipe, vocab_size: int, config: ConfigWithKernels, world: World, index: int
) -> dict[str, Any]:
    """The arguments of Megatron's `GPTModel` for one of this rank's virtual pipeline stages."""
    settings, ranks = recipe.model, world.ranks
    stage = index * ranks.pp_size + ranks.pp_rank
    layers = recipe.parallel.chunk_layers(settings.num_layers)[stage]
    multiple = VOCABULARY_MULTIPLE * ranks.tp_size
    return {
        "config": config,
        "transformer_layer_spec": LayerSpecs(recipe, config, world.groups).block(layers),
        "vocab_size": math.ceil(vocab_size / multiple) * multiple,
        "max_sequence_length": settings.positions,
        "pre_process": stage == 0,
        "post_process": stage == ranks.pp_size * ranks.vpp_size - 1,
        "share_embeddings_and_output_weights": settings.tie_embeddings,
        "position_embedding_type": settings.traits.position_embedding_type,
        "rotary_base": settings.rotary_base,
        "pg_collection": world.groups,
        "vp_stage": index if ranks.vpp_size > 1 else None,
    }


@contextmanager
def _without_megatrons_suffix() -> Iterator[None]:
    """Megatron adds the name of each module that it was building to an error's message."""
    try:
        yield
    except InputError as error:
        raise RecipeError(str(error).partition(" when instantiating ")[0]) from error


def _built_in_chunk(settings: ModelConfig, arguments: dict[str, Any]) -> torch.nn.Module:
    if not settings.is_encoder:
        return Chunk(**arguments, scale_embeddings=settings.traits.scale_embeddings)
    dropped_token = settings.mask_token_id if settings.token_dropout else None
    return EncoderChunk(**arguments, dropped_token=dropped_token)
