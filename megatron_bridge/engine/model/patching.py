"""Checks and casts the modules that hooks patch into the model, and undoes a failed patch."""

import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from megatron_bridge.core.split_linear import WHOLE_GRADIENT, is_linear
from megatron_bridge.engine.model.layers.attention import SEES_ONLY_SLICES, RotarySelfAttention
from megatron_bridge.engine.model.layers.latent_attention import LatentAttention
from megatron_bridge.engine.model.layers.parts import AttentionPart
from megatron_bridge.errors import InputError

# Each tensor-parallel rank sees only its part of what goes into or comes out of these.
_SPLIT_MODULES = (
    "linear_qkv", "q_layernorm", "k_layernorm", "core_attention", "linear_proj",
    "linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj", "linear_fc1", "linear_fc2", "experts",
)  # fmt: skip


def is_in_split_module(name: str) -> bool:
    return any(part in _SPLIT_MODULES for part in name.split("."))


def is_linear_in_a_layer(name: str, module: torch.nn.Module) -> bool:
    return is_linear(module) and re.search(r"\.\d+\.", name) is not None


def context_gatherers(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that make attention see a whole sequence under context parallelism."""
    kinds = RotarySelfAttention, LatentAttention, AttentionPart
    return [each for each in module.modules() if isinstance(each, kinds)]


def check_keeps_gatherers(before: list[torch.nn.Module], replacement: torch.nn.Module) -> None:
    if not {*before} <= {*context_gatherers(replacement)}:
        raise InputError(f"the patch replaces attention. {SEES_ONLY_SLICES}")


def check_keeps_tied_weight(name: str, module: torch.nn.Module, tied: str) -> None:
    path = tied.removeprefix(f"{name}.")
    if path != tied and path not in dict(module.named_parameters()):
        raise InputError(
            f"the output layer shares {tied}, so the new module must keep it as `{path}`. "
            "Or set model.tie_embeddings=false."
        )


def check_gradients_are_whole(name: str, module: torch.nn.Module, known: Container[int]) -> None:
    """Refuse new parameters with partial gradients under TP. `known` has the old ones' `id`s."""
    for key, parameter in module.named_parameters():
        if id(parameter) not in known and not _has_whole_gradient(parameter):
            raise InputError(
                f"each tensor-parallel rank would get only part of the gradient of {name}.{key}. "
                "Make it with SplitLinear.parameter, patch the enclosing self_attention or mlp "
                "instead, or set parallel.tp=1."
            )


def _has_whole_gradient(parameter: torch.nn.Parameter) -> bool:
    return any(vars(parameter).get(key) for key in ("tensor_model_parallel", WHOLE_GRADIENT))


def sees_part_of_a_row(name: str, parameter: torch.nn.Parameter, chunk: Any) -> bool:
    """Whether sequence parallelism must all-reduce the parameter's gradient over the TP ranks."""
    if _has_whole_gradient(parameter):
        return False
    if name.startswith("embedding.word_embeddings."):
        return bool(chunk.embedding.reduce_scatter_embeddings)
    return name.startswith(("decoder.", "embedding.")) and ".position_embeddings." not in name


def convert(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """`module.to`, except that scalar buffers keep their dtype, since they cause no promotion."""
    scalars = [
        (owner, key, buffer)
        for owner in module.modules()
        for key, buffer in owner.named_buffers(recurse=False)
        if buffer.dim() == 0
    ]
    module.to(device, dtype)
    for owner, key, buffer in scalars:
        setattr(owner, key, buffer.to(device))


def remember(roots: Iterable[torch.nn.Module]) -> Callable[[], None]:
    """Return a function that restores every module's current attributes, children and hooks."""
    modules = [vars(module) for root in roots for module in root.modules()]
    # torch keeps a module's children, parameters, buffers and hooks in dicts of their own.
    members = [each for module in modules for each in module.values() if isinstance(each, dict)]
    contents = [(each, dict(each)) for each in modules + members]

    def restore() -> None:
        for each, content in contents:
            each.clear()
            each.update(content)

    return restore
