"""Inspects and runs torch's module hooks, for fused kernels that skip a module's `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def has_hooks_on_inputs(module: torch.nn.Module) -> bool:
    """Whether a hook other than Megatron's may edit its inputs, or waits for their gradients."""
    has_backward_hooks = bool(module._backward_hooks or module._backward_pre_hooks)
    return has_backward_hooks or not all(map(_is_megatrons, module._forward_pre_hooks.values()))


def is_customized(module: torch.nn.Module) -> bool:
    """Whether the module has a replaced method or a hook that is not Megatron's."""
    has_own_method = "forward" in vars(module) or "_forward_impl" in vars(module)
    has_hooks_on_output = not all(map(_is_megatrons, module._forward_hooks.values()))
    return has_own_method or has_hooks_on_output or has_hooks_on_inputs(module)


def wait_for_weights(module: torch.nn.Module) -> None:
    """Run the pre-hooks in which DDP and FSDP all-gather weights. They are safe to run twice."""
    for key, hook in module._forward_pre_hooks.items():
        if not _is_megatrons(hook):
            continue
        if key in module._forward_pre_hooks_with_kwargs:
            hook(module, (), {})
        else:
            hook(module, ())


def wait_for_weights_ahead(layer: torch.nn.Module) -> None:
    """Move DDP's pre-hooks out of a layer that will be compiled, to just before it.

    If they were traced, they would tie the graph to this layer's parameters.
    """
    waits = []
    for module in layer.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if _is_megatrons(hook) and key not in module._forward_pre_hooks_with_kwargs:
                waits.append(functools.partial(module._forward_pre_hooks.pop(key), module))

    def wait(*_: Any) -> None:
        for each in waits:
            each()

    if waits:
        layer.register_forward_pre_hook(torch.compiler.disable(wait), prepend=True)


def _is_megatrons(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("megatron.core.")
