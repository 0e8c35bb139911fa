"""Loss unscaling, token-count correction and clipping as one factor, applied by fused AdamW."""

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

    def reset(self, factor: float = 1.0) -> None:
        """Call when the slots hold new gradients."""
        self._factor, self._originals = factor, []

    def show(self) -> None:
        """Put the true gradients into the slots, for a hook to read or edit."""
        if self._factor == 1.0 or self._originals or not self._slots:
            return
        gradients = self._gradients()
        if _is_power_of_two(self._factor):
            torch._foreach_mul_(gradients, self._factor)
            self._factor = 1.0
        else:
            # This product rounds, and a hook that only reads must not change the run.
            self._originals = [gradient.clone() for gradient in gradients]
            for gradient in gradients:
                gradient.mul_(self._factor)

    def take_divisor(self, clipping: float, device: torch.device) -> torch.Tensor | None:
        """Return AdamW's `grad_scale`. Its step leaves the true, clipped gradients in the slots."""
        if self._originals:
            for shown, original in zip(self._gradients(), self._originals, strict=True):
                is_unedited = shown == original * self._factor
                torch.where(is_unedited, original, shown / self._factor, out=shown)
        factor = self._factor * clipping
        self.reset()
        if factor == 1.0:  # AdamW then does not write the gradients back
            return None
        return torch.full((), 1 / factor, dtype=torch.float32, device=device)

    def _gradients(self) -> list[torch.Tensor]:
        return [slot.master.grad for slot in self._slots if slot.master.grad is not None]


def _is_power_of_two(value: float) -> bool:
    return math.frexp(value)[0] == 0.5
