"""Encodes a hook's `state_dict` as JSON plus tensors, and decodes it to an equal value."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from megatron_bridge.checkpoint.reading import dtype_named
from megatron_bridge.checkpoint.writing import dtype_name
from megatron_bridge.errors import InputError


def encode(name: str, state: object, device: torch.device) -> tuple[Any, dict[str, torch.Tensor]]:
    """A value that JSON cannot represent becomes an object with one key, which starts with `$`."""
    tensors: dict[str, torch.Tensor] = {}

    def visit(value: object, where: str) -> Any:
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or type(value) in (bool, int, float) or isinstance(value, str):
            return value
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            key = f"hooks/{name}/{len(tensors)}"
            tensors[key] = value.detach().clone(memory_format=torch.contiguous_format)
            dtype = dtype_name(value.dtype)
            return {"$tensor": [key, dtype, list(value.shape), value.device == device]}
        # Not their subclasses, such as a defaultdict, which would come back as something else.
        if type(value) is list or type(value) is tuple:
            items = [visit(item, f"{where}[{place}]") for place, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if type(value) is dict or type(value) is OrderedDict:
            pairs = [[visit(k, where), visit(v, f"{where}[{k!r}]")] for k, v in value.items()]
            is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return {key: item for key, item in pairs} if is_plain else {"$dict": pairs}  # noqa: C416
        raise InputError(
            f"hook {name!r}: {where} is a {type(value).__name__}, which cannot be saved. "
            "Return numbers, strings, plain lists, tuples, dicts and tensors."
        )

    if not isinstance(state, Mapping):
        raise InputError(f"hook {name!r}: state_dict() must return a dict, not {state!r}.")
    return visit(state, "state_dict()"), tensors


def decode(value: Any, read: Callable[[str], torch.Tensor], device: torch.device) -> Any:
    """Tensors that were on the run's device come back on it, and the others on the host."""

    def visit(value: Any) -> Any:
        match value:
            case {"$float": text}:
                return float(text)
            case {"$tensor": [key, dtype, shape, on_device]}:
                tensor = read(key) if all(shape) else torch.empty(shape, dtype=dtype_named(dtype))
                return tensor.to(device) if on_device else tensor
            case {"$tuple": items}:
                return tuple(map(visit, items))
            case {"$dict": pairs}:
                return {visit(key): visit(item) for key, item in pairs}
            case dict():
                return {key: visit(item) for key, item in value.items()}
            case list():
                return list(map(visit, value))
        return value

    return visit(value)
