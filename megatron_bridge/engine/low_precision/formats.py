"""Rounds to FP8 or FP4 and back to fp32, with the same scales and blocks as Transformer Engine."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.core.precision import Operand, Precision, Scheme

OPERANDS: tuple[Operand, ...] = get_args(Operand)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_LARGEST_E2M1 = 6.0
_FP32_EXPONENT_BITS = 0x7F800000
# The rows and columns that share a scale: in an input or a gradient, then in a weight.
_BLOCKS = {"block": ((1, 128), (128, 128)), "mx": ((1, 32), (1, 32)), "nvfp4": ((1, 16), (16, 16))}
# Transformer Engine's "random" Hadamard transform always uses these signs.
_HADAMARD_SIGNS = "+++-+------+-+--"


class Rounded(NamedTuple):
    values: Tensor
    """Dequantised: the scaling is undone."""
    scales: Tensor
    """A factor for each block, or 0 if the whole block became zero."""


@dataclass(frozen=True)
class Format:
    """How one operand of a linear layer is rounded."""

    dtype: torch.dtype | None
    """None means FP4 (E2M1), to which torch cannot cast."""
    block: tuple[int, int] | None
    """The rows and columns that share a scale. None means one scale for the whole tensor."""
    is_stochastic: bool = False

    @classmethod
    def of(cls, scheme: Scheme, operand: Operand, precision: Precision) -> "Format":
        activation_block, weight_block = _BLOCKS.get(scheme, (None, None))
        block = weight_block if operand == "weight" else activation_block
        if scheme == "nvfp4":
            return cls(None, block, is_stochastic=operand == "gradient")
        return cls(E5M2 if precision.fp8 == "hybrid" and operand == "gradient" else E4M3, block)

    @property
    def largest(self) -> float:
        return _LARGEST_E2M1 if self.dtype is None else torch.finfo(self.dtype).max

    def round(
        self, matrix: Tensor, scale: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Rounded:
        """Quantise and dequantise. Blocks run along the rows, the axis that a matmul sums over.

        A positive `scale` replaces the scale computed from the tensor. Values that are not finite
        become NaN, so that the step is still skipped.
        """
        rows, columns = matrix.shape
        height, width = self.block or matrix.shape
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
        if self.dtype is None:  # NVFP4 stores each block's scale in E4M3, under one fp32 scale
            whole = scale_for(amax.max(), _LARGEST_E2M1 * torch.finfo(E4M3).max)
            stored = to_fp8(amax * (whole / _LARGEST_E2M1), E4M3)
            return (whole / stored).clamp(max=torch.finfo().max).where(stored != 0, 0.0)
        scales = scale_for(amax, self.largest)
        if self.block is None:
            return scales
        return (scales.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)


def scale_for(amax: Tensor, largest: float) -> Tensor:
    """The factor that maps `amax` to `largest`, or 0 where `amax` is 0."""
    # Not `largest / amax`, which multiplies by a reciprocal and so may miss a power of two.
    scales = torch.full_like(amax, largest).div_(amax).clamp_(max=torch.finfo(torch.float32).max)
    return scales.where(amax != 0, 0.0)


def to_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to an FP8 dtype and back. It saturates, like a GPU's cast."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).float()


def to_e2m1(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Round to 0, 0.5, 1, 1.5, 2, 3, 4 or 6: ties to even, or stochastically with a `generator`."""
    values = values.clamp(-_LARGEST_E2M1, _LARGEST_E2M1)
    binade = (values.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)
    spacing = binade.clamp_(min=1.0).mul_(0.5)
    steps = values.div_(spacing)
    if generator is None:
        return steps.round_().mul_(spacing)
    chance = torch.rand(steps.shape, generator=generator, device=steps.device)
    below = steps.floor()
    return below.add_(chance < steps - below).mul_(spacing)


def hadamard_transform(matrix: Tensor) -> Tensor:
    """Mix each 16 values of a row to flatten outliers. Dot products of rows are unchanged."""
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % 16))
    return (padded.reshape(-1, 16) @ _hadamard(matrix.device)).view(padded.shape)


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    rows = [
        [float(f"{sign}0.25") * (-1) ** (row & column).bit_count() for column in range(16)]
        for row, sign in enumerate(_HADAMARD_SIGNS)
    ]
    return torch.tensor(rows, dtype=torch.float32, device=device)
