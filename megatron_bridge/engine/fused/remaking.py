"""Tensors that are cheaper to make again in the backward pass than to keep until then."""

from collections.abc import Callable

from torch import Tensor

Remake = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def mark(result: Tensor, make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
    """`make(*ingredients)` gives `result` again, from tensors that are kept anyway."""
    if result.requires_grad:
        vars(result)["remake"] = result._version, (make, ingredients)
    return result


def how_to_remake(tensor: Tensor) -> Remake:
    """An unmarked tensor, or one that was edited since, is its own ingredient."""
    version, remake = vars(tensor).get("remake", (None, None))
    return remake if remake and version == tensor._version else (Tensor.detach, (tensor,))
