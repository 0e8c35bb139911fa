"""Reads a checkpoint's weights as whole tensors, one at a time, and merges adapters into them."""

import functools
from collections.abc import Callable

import torch

from megatron_bridge.checkpoint.listing import damage_as_input_error
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.convert.export_checks import ModelContents
from megatron_bridge.convert.merges import check_merges
from megatron_bridge.core.precision import DType
from megatron_bridge.core.saved_state import WEIGHTS, state_key, stored_weights
from megatron_bridge.core.shapes import EXPERT_BIAS
from megatron_bridge.core.split_linear import adapter_tensors, apply_merges
from megatron_bridge.errors import InputError
from megatron_bridge.models.megatron_config import DTYPES
from megatron_bridge.storage.locations import Location


def read_weight(stored: StoredTensors, state: str, name: str) -> torch.Tensor:
    """In its stored dtype. A frozen parameter has no EMA or other state, so it is read live."""
    key = state_key(state, name)
    with damage_as_input_error(stored.path):
        return stored.whole(key if key in stored.index else WEIGHTS + name)


class StoredModel:
    """`weights` is `live` or a parameter state's name. `on_read` is called for each tensor."""

    def __init__(
        self,
        path: Location,
        manifest: Manifest,
        weights: str,
        dtype: DType,
        on_read: Callable[[], None] = lambda: None,
        trust_code: bool = False,
    ) -> None:
        self.dtype = DTYPES[dtype]
        self._state, self._on_read = weights, on_read
        with damage_as_input_error(path):
            self._stored = StoredTensors(path, manifest)
        index = self._stored.index
        names = sorted(stored_weights(index))
        self.contents = ModelContents(
            recipe=manifest.recipe,
            vocab_size=manifest.vocab_size,
            shapes={name: index[WEIGHTS + name].shape for name in names},
            trained=sorted(manifest.optimizer.labels(index)),
            patches=manifest.patches,
            merges=self._stored.merges,
            trust_code=trust_code,
        )
        check_merges(self.contents.merges, self.contents.shapes)

    def plain_weights(self) -> dict[str, Callable[[], torch.Tensor]]:
        """A reader for each parameter of the unpatched model, with its adapters merged in."""
        adapters = self.contents.adapter_names
        names = [name for name in self.contents.shapes if name not in adapters]
        return {name: functools.partial(self._merged, name) for name in names}

    def read(self, name: str) -> torch.Tensor:
        tensor = read_weight(self._stored, self._state, name)
        self._on_read()
        return tensor

    def cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name.endswith(EXPERT_BIAS):  # transformers keeps it in fp32 too
            return tensor
        cast = tensor.to(self.dtype)
        if self.dtype == torch.float16 and cast.isinf().any():
            raise InputError(f"{name} has values that are too large for fp16. Use bf16 or fp32.")
        return cast

    def _merged(self, name: str) -> torch.Tensor:
        layer, _, kind = name.rpartition(".")
        merges = self.contents.merges.get(layer, ())
        if not merges or (kind != "weight" and not any(kind in merge for merge in merges)):
            return self.cast(name, self.read(name))
        stored = {
            key: self.read(f"{layer}.{key}").float()
            for key in ("weight", "bias", *adapter_tensors(merges))
            if f"{layer}.{key}" in self.contents.shapes
        }
        merged = apply_merges(merges, stored)
        if "bias" not in stored and merged["bias"].any():
            raise InputError(
                f"the adapter of {layer} adds a bias, and the layer has none to merge it into. "
                "Use the checkpoint in `eval` or with init_from."
            )
        return self.cast(name, merged[kind])
