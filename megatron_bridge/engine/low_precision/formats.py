"""Rounding through FP8 and FP4, with Transformer Engine's scales and blocks. All in fp32."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.core.precision import Operand, Precision, Scheme

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_LARGEST_E2M1 = 6.0
_FP32_EXPONENT_BITS = 0x7F800000
# The rows and columns that share a scale: in an input or a gradient, then in a weight.
_BLOCKS = {"block": ((1, 128), (128, 128)), "mx": ((1, 32), (1, 32)), "nvfp4": ((1, 16), (16, 16))}
# Transformer Engine's "random" Hadamard transform always has these.
_HADAMARD_SIGNS = "+++-+------+-+--"


class Rounded(NamedTuple):
    values: Tensor
    """With the scaling undone."""
    scales: Tensor
    """A factor for each block, or 0 if nothing is left of the block."""


@dataclass(frozen=True)
class Format:
    """How one operand of a linear layer is rounded."""

    dtype: torch.dtype | None
    """None is E2M1, to which torch cannot cast."""
    block: tuple[int, int] | None
    """None is the whole tensor."""
    is_stochastic: bool = False

    @classmethod
    def of(cls, scheme: Scheme, operand: Operand, precision: Precision) -> "Format":
        block = _BLOCKS[scheme][operand == "weight"] if scheme in _BLOCKS else None
        if scheme == "nvfp4":
            return cls(None, block, is_stochastic=operand == "gradient")
        return cls(E5M2 if precision.fp8 == "hybrid" and operand == "gradient" else E4M3, block)

    @property
    def largest(self) -> float:
        return _LARGEST_E2M1 if self.dtype is None else torch.finfo(self.dtype).max

    def round(
        self, matrix: Tensor, scale: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Rounded:
        """Blocks run along the rows, which is the axis that a product sums over.

        A positive `scale` takes the place of the tensor's own. What is not finite becomes NaN,
        so that the step is still skipped.
        """
        (rows, columns), (height, width) = matrix.shape, self.block or matrix.shape
        blocks = matrix.float()
        if rows % height or columns % width:
            blocks = F.pad(blocks, (0, -columns % width, 0, -rows % height))
        padded = blocks.shape
        blocks = blocks.reshape(padded[0] // height, height, padded[1] // width, width)
        amax = blocks.abs().amax((1, 3), keepdim=True)
        scales = self._scales(amax)
        if scale is not None:
            scales = torch.where((scale > 0) & (scales > 0), scale, scales)
        if self.dtype is None:
            on_grid = to_e2m1(blocks * scales, generator if self.is_stochastic else None)
        else:
            on_grid = to_fp8(blocks * scales, self.dtype)
        values = on_grid.div_(scales.where(scales != 0, 1.0))
        return Rounded(values.reshape(padded)[:rows, :columns], scales.flatten())

    def _scales(self, amax: Tensor) -> Tensor:
        if self.dtype is None:  # a block's scale is itself stored in E4M3, under one of fp32
            whole = scale_for(amax.max(), _LARGEST_E2M1 * torch.finfo(E4M3).max)
            stored = to_fp8(amax * (whole / _LARGEST_E2M1), E4M3)
            return (whole / stored).clamp(max=torch.finfo().max).where(stored != 0, 0.0)
        scales = scale_for(amax, self.largest)
        if self.block is None:
            return scales
        return (scales.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)


def scale_for(amax: Tensor, largest: float) -> Tensor:
    """The factor that takes `amax` to `largest`, or 0 where `amax` is."""
    # Not `largest / amax`, which multiplies by a reciprocal and so may miss a power of two.
    scales = torch.full_like(amax, largest).div_(amax).clamp_(max=torch.finfo(torch.float32).max)
    return scales.where(amax != 0, 0.0)


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturating, as a GPU's cast is."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).float()


def to_e2m1(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """To 0, 0.5, 1, 1.5, 2, 3, 4 or 6: the nearest with ties to even, or by chance without bias."""
    values = values.clamp(-_LARGEST_E2M1, _LARGEST_E2M1)
    binade = (values.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)
    spacing = binade.clamp_(min=1.0).mul_(0.5)
    steps = values.div_(spacing)
    if generator is None:
        return steps.round_().mul_(spacing)
    chance, below = torch.rand(steps.shape, generator=generator, device=steps.device), steps.floor()
    return below.add_(chance < steps - below).mul_(spacing)


def hadamard_transform(matrix: Tensor) -> Tensor:
    """Mix each 16 values of a row, to flatten outliers. Products of such rows stay the same."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % 16))
    return (padded.reshape(-1, 16) @ _hadamard(matrix.device)).view(padded.shape)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    rows = [
        [float(f"{sign}0.25") * (-1) ** (row & column).bit_count() for column in range(16)]
        for row, sign in enumerate(_HADAMARD_SIGNS)
    ]
    return torch.tensor(rows, dtype=torch.float32, device=device)
