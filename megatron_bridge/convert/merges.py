"""Checks the merge formulas that a checkpoint stores, before any of them is evaluated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megatron_bridge import limits
from megatron_bridge.core.split_linear import Merge, Merges, adapter_tensors, apply_merges
from megatron_bridge.errors import InputError, first_line

# A product of a column and a row is far larger than both, so a small file could fill the memory.
_MOST_GROWTH = 64


def check_merges(merges: Merges, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Tries each layer's formulas on tensors that have shapes but no values."""
    tried = set()
    for layer, own in merges.items():
        try:
            names = ["weight", "bias", *sorted(_tensor_names(own))]
            used = {name: shapes[key] for name in names if (key := f"{layer}.{name}") in shapes}
            if (case := repr((own, used))) not in tried:
                tried.add(case)
                _try(own, used)
        except (ValueError, SyntaxError, RuntimeError, MemoryError) as error:
            raise InputError(
                f"the adapter of {layer} cannot be merged: {first_line(error):.400}. "
                "Use the checkpoint in `eval` or with init_from."
            ) from None


def _tensor_names(merges: Sequence[Merge]) -> set[str]:
    lengths = (1 + sum(map(len, merge.values())) for merge in merges)
    if sum(lengths) > limits.MERGE_TEXT.most:
        raise ValueError(
            f"its formulas are past the limit of {limits.MERGE_TEXT.most:,} characters"
        )
    return adapter_tensors(merges)


def _try(merges: Sequence[Merge], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not shapes.get("weight"):
        raise ValueError("the layer has no weight")
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    largest = max(tensor.numel() for tensor in tensors.values())
    with _SizeLimit(max(_MOST_GROWTH * largest, limits.MERGE_VALUES.most)):
        apply_merges(merges, tensors)


class _SizeLimit(TorchFunctionMode):
    def __init__(self, most: int) -> None:
        self._most = most

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.numel() > self._most:
            raise ValueError(f"an intermediate result is past the limit of {self._most:,} values")
        return result
