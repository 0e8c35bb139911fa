"""Encodes a hook's or an optimizer's state as JSON plus tensors, and decodes it. No pickle."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from megatron_bridge.errors import InputError


def encode(
    state: object,
    prefix: str,
    device: torch.device,
    where: str,
    whole_shapes: Mapping[Any, Sequence[int]] = MappingProxyType({}),
) -> tuple[Any, dict[str, torch.Tensor]]:
    """A value that JSON cannot represent becomes an object with one key, which starts with `$`.

    The tensors' keys start with `prefix`, and they may be views. `where` names `state` in an error.
    A tensor whose shape is in `whole_shapes` is a slice of a stored tensor of that other shape.
    """
    tensors: dict[str, torch.Tensor] = {}

    def visit_tensor(value: torch.Tensor) -> Any:
        key = f"{prefix}/{len(tensors)}"
        tensors[key] = value.detach().contiguous()
        if value.numel() == 1:  # which counts as contiguous, whatever its strides
            tensors[key] = value.detach().clone(memory_format=torch.contiguous_format)
        dtype, shape = dtype_name(value.dtype), list(whole_shapes.get(value.shape, value.shape))
        described = {"$tensor": [key, dtype, shape, value.device == device]}
        if value.is_contiguous():
            return described
        # A product with a transposed matrix, such as `eigh` gives, rounds differently.
        return {"$strided": [list(value.dim_order()), described]}

    def visit(value: object, where: str) -> Any:
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or type(value) in (bool, int, float) or isinstance(value, str):
            return value
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return visit_tensor(value)
        if isinstance(value, torch.dtype):
            return {"$dtype": dtype_name(value)}
        if isinstance(value, torch.Size):
            return {"$size": list(value)}
        # Not their subclasses, such as a defaultdict, which would come back as something else.
        if type(value) is list or type(value) is tuple or type(value) is deque:
            items = [visit(item, f"{where}[{place}]") for place, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": [items, value.maxlen]}
            return items if isinstance(value, list) else {"$tuple": items}
        if type(value) is dict or type(value) is OrderedDict:
            pairs = [[visit(k, where), visit(v, f"{where}[{k!r}]")] for k, v in value.items()]
            is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return {key: item for key, item in pairs} if is_plain else {"$dict": pairs}  # noqa: C416
        raise InputError(
            f"{where} is a {type(value).__name__}, which cannot be saved. "
            "Use numbers, strings, plain lists, tuples, dicts and tensors."
        )

    return visit(state, where), tensors


def decode(value: Any, read: Callable[[str], torch.Tensor], device: torch.device) -> Any:
    """Tensors that were on the run's device come back on it, and the others on the host."""

    def visit(value: Any) -> Any:
        match value:
            case {"$float": text}:
                return float(text)
            case {"$tensor": [key, dtype, shape, on_device]}:
                tensor = read(key) if all(shape) else torch.empty(shape, dtype=dtype_named(dtype))
                return tensor.to(device) if on_device else tensor
            case {"$strided": [order, described]}:
                return _with_dim_order(visit(described), order)
            case {"$dtype": name}:
                return dtype_named(name)
            case {"$size": sizes}:
                return torch.Size(sizes)
            case {"$tuple": items}:
                return tuple(map(visit, items))
            case {"$deque": [items, most]}:
                return deque(map(visit, items), most)
            case {"$dict": pairs}:
                return {visit(key): visit(item) for key, item in pairs}
            case dict():
                return {key: visit(item) for key, item in value.items()}
            case list():
                return list(map(visit, value))
        return value

    return visit(value)


def _with_dim_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    if tensor.dim() != len(order):  # the reader has taken a flat slice of it
        return tensor
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, order, **options).copy_(tensor)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(
            f"the checkpoint holds tensors of type {name}. Upgrade torch to read them."
        )
    return dtype
