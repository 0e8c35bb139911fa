"""A hook's `state_dict` as JSON plus tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from megatron_bridge.core import state_encoding
from megatron_bridge.errors import InputError

decode = state_encoding.decode


def encode(name: str, state: object, device: torch.device) -> tuple[Any, dict[str, torch.Tensor]]:
    """The tensors are copies, since the hook may go on changing its own."""
    where = f"hook {name!r}: state_dict()"
    if not isinstance(state, Mapping):
        raise InputError(f"{where} must return a dict, not {state!r}.")
    encoded, tensors = state_encoding.encode(state, f"hooks/{name}", device, where)
    return encoded, {key: tensor.clone() for key, tensor in tensors.items()}
