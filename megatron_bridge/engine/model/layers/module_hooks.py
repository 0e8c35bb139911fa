"""Inspects and runs torch's module hooks, for fused kernels that skip a module's `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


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


def guard_on_hooks(layer: torch.nn.Module) -> None:
    """Make a compiled layer notice its hooks.

    By default, a layer with hooks reuses the graph of a layer without any, and never runs them.
    """
    compiled: Any = layer._compiled_call_impl

    def call(*args: Any, **kwargs: Any) -> Any:
        # For each call, since the setting is a thread's, and recomputation may run on another.
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            return compiled(*args, **kwargs)

    layer._compiled_call_impl = call


def add_output_hook(module: torch.nn.Module, hook: Callable[..., Any]) -> RemovableHandle:
    """Add a forward hook that runs after users' hooks, but before FSDP frees a layer's weights."""
    handle = module.register_forward_hook(hook)
    for key, each in list(module._forward_hooks.items()):
        if _is_megatrons(each):
            module._forward_hooks[key] = module._forward_hooks.pop(key)
    return handle


def _is_megatrons(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("megatron.core.")
