"""`read_weights`: a checkpoint's weights by name, for a program of the user's."""

from collections.abc import Iterator, Mapping

import torch

from megatron_bridge.checkpoint.listing import damage_as_input_error
from megatron_bridge.checkpoint.parts import open_checkpoint
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.convert.export import check_weights
from megatron_bridge.convert.weights import read_weight
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.saved_state import stored_weights
from megatron_bridge.engine.model.chunk import model_order
from megatron_bridge.storage.locations import Location, as_given


def read_weights(checkpoint: str | Location, *, weights: str = LIVE) -> Mapping[str, torch.Tensor]:
    """The weights of a checkpoint, or of a run's newest, under the names that hooks see.

    Each tensor is read when it is looked up, whole and on the CPU, and is not kept. Trained weights
    are the fp32 master weights. Adapters are not merged. `weights` is `live` or a parameter
    state's name, such as `ema`.
    """
    path, manifest = open_checkpoint(as_given(checkpoint))
    check_weights(weights, manifest.parameter_states)
    with damage_as_input_error(path):
        return _NamedWeights(StoredTensors(path, manifest), weights)


class _NamedWeights(Mapping[str, torch.Tensor]):
    def __init__(self, stored: StoredTensors, state: str) -> None:
        self._stored, self._state = stored, state
        self._names = dict.fromkeys(sorted(stored_weights(stored.index), key=model_order))

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._names:
            raise KeyError(name)
        with torch.device("cpu"):
            return read_weight(self._stored, self._state, name)

    def __contains__(self, name: object) -> bool:
        return name in self._names  # `Mapping` would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} {self._state} weights of {self._stored.path}>"
