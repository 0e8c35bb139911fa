"""Builds a custom model by calling the user's function: Megatron's modules, or a plain module."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.core.model_context import ModelContext
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.custom_chunk import CustomChunk
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed, generators_restored, seed_generators


def build_custom_chunk(
    recipe: Recipe, vocab_size: int, megatron: Mapping[str, Any], world: World
) -> CustomChunk:
    """Every rank builds with the same seed, so that a plain module's replicas start equal."""
    settings, config = recipe.model, megatron["config"]
    assert isinstance(settings, CustomModelConfig)
    build = settings.builder()
    options = dict(settings.options)
    if "context" in inspect.signature(build).parameters:
        options["context"] = ModelContext(recipe=recipe, vocab_size=vocab_size, megatron=megatron)
    seed = derive_seed(recipe.seed, "own model")
    with generators_restored(), world.constructing():
        seed_generators(seed)
        world.reseed(seed)
        module = build(**options)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{settings.family} must return a torch.nn.Module, not {module!r:.60}.")
    is_megatron = isinstance(module, MegatronModule)
    if not is_megatron and world.ranks.dp_size < world.ranks.world_size:
        raise InputError(
            f"{settings.family} returns a plain module, which can only be data-parallel. "
            "Set parallel.tp and parallel.pp to 1, or build it from Megatron's modules."
        )
    # Non-persistent buffers, such as RoPE frequencies, are constants that must keep their dtype.
    constants = [
        (each, name, buffer)
        for each in module.modules()
        for name, buffer in each.named_buffers(recurse=False)
        if name in each._non_persistent_buffers_set
    ]
    module.to(world.device)._apply(
        lambda tensor: tensor.to(config.params_dtype) if tensor.is_floating_point() else tensor
    )
    for each, name, buffer in constants:
        setattr(each, name, buffer.to(world.device))
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    return CustomChunk(module.train(), config, is_megatron)
