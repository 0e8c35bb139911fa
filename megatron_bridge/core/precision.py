"""The number format that a run computes in."""

from typing import Literal

from megatron_bridge.config.sections import Positive, Section
from megatron_bridge.config.units import PositiveCount

DType = Literal["fp32", "bf16", "fp16"]


class Precision(Section):
    """The loss scale applies to fp16 alone. Its fields are named as in Megatron."""

    dtype: DType = "fp32"
    loss_scale: Positive | None = None
    """A fixed scale, in place of the dynamic one."""
    initial_loss_scale: Positive = 2.0**16
    min_loss_scale: Positive = 1.0
    loss_scale_window: PositiveCount = 1000
    """The scale doubles after this many steps without an overflow."""
    hysteresis: PositiveCount = 2
    """The scale halves after this many overflows."""
