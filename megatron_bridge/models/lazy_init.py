"""For a resume: an initial weight is drawn only if a hook uses it before the checkpoint loads."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megatron_bridge.engine.distributed.shards import Shard

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_leaf", "requires_grad", "grad")
# Any function that is not listed counts as reading the values.
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.requires_grad_,
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.__len__,
    Tensor.is_floating_point,
    Tensor.is_complex,
    torch._has_compatible_shallow_copy_type,
}


class LazyInit(TorchFunctionMode):
    """Inside this context, the first use of a deferred weight draws it."""

    def __init__(self, draw: Callable[[Shard], None]) -> None:
        super().__init__()
        self._draw = draw
        self._undrawn: dict[int, Shard] = {}

    def defer(self, shard: Shard) -> None:
        shard.parameter.detach().zero_()  # nothing is loaded into the vocabulary's padding
        self._undrawn[id(shard.parameter)] = shard

    def finish(self, to_be_loaded: Container[int]) -> None:
        """Draw the others: a hook may keep a module that it has taken out of the model."""
        for identity, shard in self._undrawn.items():
            if identity not in to_be_loaded:
                self._draw(shard)
        self._undrawn = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # `Module.to` makes the next two calls for each parameter, also where nothing changes.
        if function == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
            return None
        if function is Tensor.to:
            if id(args[0]) in self._undrawn and function(*args, **kwargs) is not args[0]:
                self._draw_among([args[0]])
        elif function not in _READS_NO_VALUES:
            self._draw_among(tree_leaves((args, kwargs)))
        return function(*args, **kwargs)

    def _draw_among(self, values: list[object]) -> None:
        for value in values:
            if shard := self._undrawn.pop(id(value), None):
                self._draw(shard)
