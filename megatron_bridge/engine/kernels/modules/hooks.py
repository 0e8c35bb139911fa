"""A fused kernel computes for modules that it does not call, and so must mind their hooks."""

from collections.abc import Callable
from typing import Any

import torch


def has_users_pre_hooks(module: torch.nn.Module) -> bool:
    return not all(map(_is_megatrons, module._forward_pre_hooks.values()))


def is_customized(module: torch.nn.Module) -> bool:
    """Whether it matters to anybody but Megatron that the module itself is called."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    has_backward_hooks = bool(module._backward_hooks or module._backward_pre_hooks)
    has_own_method = "forward" in vars(module) or "_forward_impl" in vars(module)
    return has_own_method or has_backward_hooks or not all(map(_is_megatrons, hooks))


def wait_for_weights(module: torch.nn.Module) -> None:
    """DDP and FSDP gather a module's weights in pre-hooks, which may run more than once."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            hook(module, (), {})
        else:
            hook(module, ())


def _is_megatrons(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("megatron.core.")
