"""Activations that are cheaper to recompute in the backward pass than to keep until then."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Recomputation = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def mark(result: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For `linear`: `function(*inputs)` gives `result` again, from tensors that are kept anyway."""
    if result.requires_grad:
        vars(result)["recomputation"] = result._version, (function, inputs)
    return result


def how_to_recompute(tensor: Tensor) -> Recomputation:
    """An unmarked tensor, or one that was edited since, is its own input."""
    version, marked = vars(tensor).get("recomputation", (None, None))
    return marked if marked and version == tensor._version else (Tensor.detach, (tensor,))


@contextmanager
def not_kept(
    result: Tensor, function: Callable[[Tensor], Tensor], source: Tensor
) -> Iterator[None]:
    """Whatever saves `result` or a view of it inside gets `function(source)` in the backward pass.

    Unlike `mark`, this needs nothing of the module that takes `result`.
    """
    address, version = result.untyped_storage().data_ptr(), result._version
    source = source.detach()

    def pack(tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if is_plain and (tensor.untyped_storage().data_ptr(), tensor._version) == (
            address,
            version,
        ):
            return tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()  # an output would otherwise hold its own graph, in a cycle

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return function(source).as_strided(*packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
