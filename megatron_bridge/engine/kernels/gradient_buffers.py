"""Gradient accumulation fusion: the backward pass adds a weight's gradient into DDP's buffer."""

import itertools
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_HANDLE, _HELD = "gradient_handle", "held_by_a_hook"
_weights: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
_numbers = itertools.count()


def accumulate_in_place(parameters: Iterable[torch.nn.Parameter]) -> list[Any]:
    """Call this before DDP adds its hooks, and keep the result for as long as DDP's hooks live.

    DDP expects either a gradient from autograd or a flag that it was added already. The flag is set
    in each backward pass, since a patch or a loss may also use the weight through plain autograd.
    """
    nodes = []
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        number = next(_numbers)
        _weights[number] = parameter
        vars(parameter)[_HANDLE] = torch.tensor(number, device="cpu")
        vars(parameter).pop("zero_out_wgrad", None)  # or DDP would add the placeholder
        placeholder = parameter.new_zeros(()).expand(parameter.shape)

        def tell_ddp(*_: Any, weight: Any = parameter, zeros: Tensor = placeholder) -> None:
            weight.grad_added_to_main_grad = weight.grad is None
            if weight.grad is None:
                weight.grad = zeros

        nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
        nodes[-1].register_hook(tell_ddp)
    return nodes


def gradient_buffer(weight: Any) -> Tensor | None:
    """The buffer to add a weight's gradient into, or None if autograd must return the gradient."""
    # This is false within `torch.autograd.grad`, which must leave the buffers alone.
    is_ordinary_pass = torch.autograd._is_checkpoint_valid()
    is_open = _HANDLE in vars(weight) and is_ordinary_pass and not _is_awaited(weight)
    return weight.main_grad if is_open else None


def refresh_handles(weights: Iterable[Tensor]) -> None:
    """Call before compiled layers run. They cannot see hooks, so a hooked weight has no handle."""
    for weight in weights:
        is_wanted = _is_awaited(weight) or _HELD in vars(weight)
        vars(weight)["offered_handle"] = None if is_wanted else vars(weight).get(_HANDLE)


def mark_as_held(weight: Tensor) -> None:
    """A hook holds `weight` and may call `torch.autograd.grad`, so do not fuse it when compiled."""
    vars(weight)[_HELD] = True


def handle_of(weight: Tensor) -> Tensor | None:
    """Identifies the weight to a custom operator. Being a tensor, it lets layers share a graph."""
    return getattr(weight, "offered_handle", None)


def weight_for_handle(handle: Tensor) -> Tensor:
    return _weights[int(handle)]


def _is_awaited(weight: Any) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
