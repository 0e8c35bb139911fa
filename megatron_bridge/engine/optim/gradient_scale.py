"""Loss unscaling, token-count correction and clipping as one factor, applied in the update."""

import math
from collections.abc import Sequence

import torch

from megatron_bridge.engine.optim.ddp import OptimizerSlice


class GradientScale:
    """The true gradients are the slots' gradients times a factor that has not been applied yet."""

    def __init__(self, slots: Sequence[OptimizerSlice]) -> None:
        self._slots = slots
        self._factor = 1.0
        self._originals: list[torch.Tensor] = []
        """The gradients before the factor was applied, kept while hooks see the true ones."""

    @property
    def unapplied(self) -> float:
        """The factor between what the slots hold now and the true gradients."""
        return 1.0 if self._originals else self._factor

    def reset(self, factor: float = 1.0) -> None:
        """Call when the slots hold new gradients."""
        self._factor, self._originals = factor, []

    def apply(self) -> None:
        """Put the true gradients into the slots for good."""
        if self.unapplied != 1.0 and (gradients := self._gradients()):
            torch._foreach_mul_(gradients, self._factor)
        self.reset()

    def show(self) -> None:
        """Put the true gradients into the slots, for a hook to read or edit."""
        if self.unapplied == 1.0:
            return
        if _is_power_of_two(self._factor):
            self.apply()
            return
        # This product rounds, and a hook that only reads must not change the run.
        self._originals = [gradient.clone() for gradient in self._gradients()]
        for gradient in self._gradients():
            gradient.mul_(self._factor)

    def take(self) -> float:
        """Undo `show`, except for hooks' edits, and return the factor for the update to apply."""
        if self._originals:
            for shown, original in zip(self._gradients(), self._originals, strict=True):
                is_unedited = shown == original * self._factor
                torch.where(is_unedited, original, shown / self._factor, out=shown)
        factor = self._factor
        self.reset()
        return factor

    def _gradients(self) -> list[torch.Tensor]:
        return [slot.master.grad for slot in self._slots if slot.master.grad is not None]


def _is_power_of_two(value: float) -> bool:
    return math.frexp(value)[0] == 0.5
