"""Activation checkpointing of single tensors that are cheaper to recompute than to save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Recomputation = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def mark(result: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Tell `linear` that `function(*inputs)` recomputes `result` from tensors saved anyway."""
    if result.requires_grad:
        vars(result)["recomputation"] = result._version, (function, inputs)
    return result


def how_to_recompute(tensor: Tensor) -> Recomputation:
    """The function and inputs from `mark`. An unmarked or edited tensor is its own input."""
    version, marked = vars(tensor).get("recomputation", (None, None))
    return marked if marked and version == tensor._version else (Tensor.detach, (tensor,))


@contextmanager
def instead_of_saving(
    result: Tensor, function: Callable[[Tensor], Tensor], source: Tensor
) -> Iterator[None]:
    """In this context, autograd does not save `result` but recomputes it as `function(source)`.

    That includes views of `result`. Unlike `mark`, this works with any module that takes `result`.
    """
    address, version = result.untyped_storage().data_ptr(), result._version
    source = source.detach()

    def pack(tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        is_view = is_plain and tensor.untyped_storage().data_ptr() == address
        if is_view and tensor._version == version:
            return tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()  # an output would otherwise hold its own graph, in a cycle

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return function(source).as_strided(*packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
