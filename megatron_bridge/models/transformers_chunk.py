"""Makes a model chunk of transformers' module, and tests what its tokens attend to."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.custom_chunk import TransformersChunk
from megatron_bridge.engine.model.deferred_init import free_storage
from megatron_bridge.errors import RecipeError
from megatron_bridge.models.transformers_module import new_module, training_config

_HALF = 4
"""The tokens in each half of a row that `_attends_across` tries."""


def build_transformers_chunk(
    recipe: Recipe, vocab_size: int, config: TransformerConfig, world: World, is_deferred: bool
) -> TransformersChunk:
    """Its weights are zeros, or have no storage if `is_deferred`. The caller loads them."""
    settings, dtype = recipe.model, config.params_dtype
    assert isinstance(settings, TransformersModelConfig)
    with world.private_randomness():
        module = new_module(settings, training_config(settings, vocab_size), dtype)
    for parameter in module.parameters():
        free_storage(parameter, dtype, world.device)
    chunk = TransformersChunk(module.to(world.device).requires_grad_(False).eval(), config)
    _check_attention(chunk, recipe, world)
    for parameter in module.parameters():
        free_storage(parameter, dtype, world.device)
        if not is_deferred:
            parameter.data = parameter.data.new_zeros(parameter.shape)
    if settings.recompute_granularity == "full":
        if not module.supports_gradient_checkpointing:
            raise RecipeError(
                f"model.recompute_granularity: {type(module).__name__} lacks it. Remove it."
            )
        module.gradient_checkpointing_enable({"use_reentrant": False})
    module.requires_grad_()
    return chunk.train()


def _check_attention(chunk: TransformersChunk, recipe: Recipe, world: World) -> None:
    """With stand-ins for the weights, which all share the memory of the largest."""
    parameters = list(chunk.parameters())
    # The range of fp16 is too small for gradients that must be told from zero.
    dtype = torch.float32 if parameters[0].dtype == torch.float32 else torch.bfloat16
    values = torch.empty(max(map(Tensor.numel, parameters)), dtype=dtype, device=world.device)
    values.normal_(0, 0.02, generator=torch.Generator(world.device).manual_seed(0))
    for each in parameters:
        shared = values[: each.numel()].view(each.shape)
        each.data = shared if each.dim() > 1 else 1 + shared
    name, rows = recipe.model.pretrained, min(2, recipe.train.micro_batch_size)
    positions = torch.arange(2 * _HALF, device=world.device).repeat(rows, 1)
    first, second = slice(None, _HALF), slice(_HALF, None)
    with _noting_linears(chunk):
        sees_later_tokens = _attends_across(chunk, positions, source=second, target=first)
    if sees_later_tokens:
        raise RecipeError(
            f"model.pretrained: the tokens of {name} attend to later ones, so it is no causal "
            "language model. Choose another model."
        )
    if recipe.data.packing and _attends_across(chunk, positions % _HALF, first, second):
        raise RecipeError(
            f"data.packing: transformers' module for {name} cannot keep the documents of a row "
            "apart. Set data.packing=false."
        )


@contextmanager
def _noting_linears(chunk: TransformersChunk) -> Iterator[None]:
    def note(name: str, module: Any, inputs: Any, output: object) -> None:
        if isinstance(output, Tensor):
            chunk.plain_linears.add(name)

    with ExitStack() as hooks:
        for name, module in chunk.named_modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        yield


@torch.enable_grad()
def _attends_across(
    chunk: TransformersChunk, positions: Tensor, source: slice, target: slice
) -> bool:
    """Whether the logits at `target` depend on `source`. If not, the gradient is exactly zero."""
    embedded: list[Tensor] = []

    def watch(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = torch.arange(1, positions.size(1) + 1, device=positions.device).expand_as(positions)
    with chunk.input_embeddings().register_forward_hook(watch):
        logits = chunk.logits(tokens.contiguous(), positions)[:, target]
    if not embedded or embedded[0].shape[:2] != tokens.shape:
        raise RecipeError(
            "model.pretrained: its module does not embed a batch of tokens in one call, so what "
            "they attend to cannot be checked. Choose another model."
        )
    (gradient,) = torch.autograd.grad(logits.float().square().sum(), embedded[0])
    return bool(gradient[:, source].any())
