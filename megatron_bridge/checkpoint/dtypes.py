"""torch's types under the names that files give them."""

import torch

from megatron_bridge.errors import InputError


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InputError(
            f"the checkpoint holds tensors of type {name}. Upgrade torch to read them."
        )
    return dtype
