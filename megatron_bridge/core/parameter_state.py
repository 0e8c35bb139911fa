"""A hook's own value for every trained weight."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Initial = Literal["zeros", "weights"]

LIVE = "live"
"""In place of a parameter state's name: the weights themselves."""


class ParameterState(Mapping[str, "Tensor"]):
    """By parameter name, this rank's share of the values: flat fp32 tensors, to change in place.

    It is sharded like the optimizer's state, so which elements a rank holds depends on the layout.
    Work on it element by element, and the result does not.
    """

    @abstractmethod
    def __setitem__(self, name: str, values: Tensor) -> None:
        """Copy values in, as `state[name] = x` and `state[name] += x` do."""

    @property
    @abstractmethod
    def weights(self) -> Mapping[str, Tensor]:
        """The same elements of the fp32 master weights, to read."""

    @property
    @abstractmethod
    def gradients(self) -> Mapping[str, Tensor]:
        """The same elements of the reduced gradients, to read in `GradientsReady`."""
