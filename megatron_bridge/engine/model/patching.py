"""Checks and fits the modules that hooks put into the model, and takes them out again."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from megatron_bridge.core.split_linear import WHOLE_GRADIENT
from megatron_bridge.errors import InputError

# Each tensor-parallel rank sees only its part of what goes into or comes out of these.
_SPLIT_MODULES = (
    *("linear_qkv", "q_layernorm", "k_layernorm", "core_attention", "linear_proj"),
    *("linear_fc1", "linear_fc2", "experts"),
)


def check_keeps_tied_weight(name: str, module: torch.nn.Module, tied: str) -> None:
    path = tied.removeprefix(f"{name}.")
    if path != tied and path not in dict(module.named_parameters()):
        raise InputError(
            f"the output layer shares {tied}, so the new module must keep it as `{path}`. "
            "Or set model.tie_embeddings=false."
        )


def check_gradients_are_whole(name: str, module: torch.nn.Module, known: Container[int]) -> None:
    """Under tensor parallelism. `known` has the `id` of each parameter from before the patch."""
    if not any(part in _SPLIT_MODULES for part in name.split(".")):
        return
    for key, parameter in module.named_parameters():
        marks = vars(parameter)
        if not (
            id(parameter) in known
            or marks.get("tensor_model_parallel")
            or marks.get(WHOLE_GRADIENT)
        ):
            raise InputError(
                f"each tensor-parallel rank would get only part of the gradient of {name}.{key}. "
                "Make it with SplitLinear.parameter, patch the enclosing self_attention or mlp "
                "instead, or set parallel.tp=1."
            )


def sees_part_of_a_row(name: str, parameter: torch.nn.Parameter, chunk: Any) -> bool:
    """Under sequence parallelism: whether tensor-parallel ranks must add up its gradient."""
    if vars(parameter).get("tensor_model_parallel") or vars(parameter).get(WHOLE_GRADIENT):
        return False
    if name.startswith("embedding.word_embeddings."):
        return bool(chunk.embedding.reduce_scatter_embeddings)
    return name.startswith(("decoder.", "embedding.")) and ".position_embeddings." not in name


def convert(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Scalar buffers keep their precision: they promote nothing that they are combined with."""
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
    """Returns a function that gives each module its present attributes, members and hooks back."""
    modules = [vars(module) for root in roots for module in root.modules()]
    # torch keeps a module's children, parameters, buffers and hooks in dicts of their own.
    members = [each for module in modules for each in module.values() if isinstance(each, dict)]
    contents = [(each, dict(each)) for each in modules + members]

    def restore() -> None:
        for each, content in contents:
            each.clear()
            each.update(content)

    return restore
