"""Flattens a hook's state into plain values, by path, that can be copied and compared."""

import dataclasses
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from megatron_bridge.core.hook import Hook
from megatron_bridge.core.parameter_state import ParameterState
from megatron_bridge.testing.verification.attribution import is_built_in, is_users_file

_MAX_DEPTH = 6


def saved_leaves(hook: Hook) -> Iterator[tuple[str, Any]]:
    return _leaves("state_dict()", hook.state_dict(), _MAX_DEPTH, type(hook))


def working_leaves(hook: Hook) -> Iterator[tuple[str, Any]]:
    """Includes options, which a hook may change, but not a built-in base's private attributes."""
    bases = [base for base in type(hook).__mro__ if issubclass(base, Hook) and is_built_in(base)]
    ours = {name for base in bases for name in base.__private_attributes__}
    for name, value in (vars(hook) | (hook.__pydantic_private__ or {})).items():
        if name not in ours:
            yield from _leaves(name, value, _MAX_DEPTH, type(hook))


def _leaves(path: str, value: Any, depth: int, owner: type) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.nn.Parameter | ParameterState) or not depth:
        return  # parameters and parameter states are compared separately
    if value is None or isinstance(value, bool | int | float | str):
        yield path, value
    elif isinstance(value, torch.Tensor):
        yield path, value.detach().to("cpu", torch.float64, copy=True).numpy()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        yield path, np.array(value, np.float64)
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(map(repr, value)))
    elif (state := _generator_state(value)) is not None:
        yield path, f"a generator in the state {hash(state) % 10**8}"
    else:
        for key, part in _parts(value, owner):
            yield from _leaves(path + key, part, depth - 1, owner)


def _generator_state(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, torch.Generator):
        return tuple(value.get_state().tolist())
    if isinstance(value, np.random.Generator):
        return tuple(repr(value.bit_generator.state).encode())
    if isinstance(value, np.random.RandomState):
        _, words, place, *_ = value.get_state()
        return (*map(int, words), int(place))
    return value.getstate()[1] if type(value) is random.Random else None


def _parts(value: Any, owner: type) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{k!r}]", v) for k, v in value.items() if isinstance(k, int | str | tuple)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{place}]", item) for place, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not is_built_in(type(value)):
        return [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if isinstance(value, SimpleNamespace) or _is_helper(type(value), owner):
        return [(f".{name}", part) for name, part in getattr(value, "__dict__", {}).items()]
    return []


def _is_helper(kind: type, owner: type) -> bool:
    """Whether the hook's author wrote the class. A library's object need not survive a resume."""
    package = kind.__module__.partition(".")[0]
    if is_built_in(kind) or issubclass(kind, Hook | torch.nn.Module):
        return False
    if package == owner.__module__.partition(".")[0]:
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file and is_users_file(file))
