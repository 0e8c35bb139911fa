"""The number format that a run computes in."""

from typing import Literal, Self

from pydantic import ConfigDict, model_validator

from megatron_bridge.config.options import Options
from megatron_bridge.config.sections import Positive
from megatron_bridge.config.units import PositiveCount

DType = Literal["fp32", "bf16", "fp16"]


class LossScaling(Options):
    """For fp16 alone. The fields are named as in Megatron."""

    loss_scale: Positive | None = None
    """A fixed scale, in place of the dynamic one."""
    initial_loss_scale: Positive = 2.0**16
    min_loss_scale: Positive = 1.0
    loss_scale_window: PositiveCount = 1000
    """The scale doubles after this many steps in a row without an overflow."""
    hysteresis: PositiveCount = 2
    """The scale halves at each overflow from this one on, counted since it last doubled."""

    @model_validator(mode="after")
    def _starts_above_its_floor(self) -> Self:
        if self.initial_loss_scale < self.min_loss_scale:
            raise ValueError("min_loss_scale: is above initial_loss_scale. Lower it.")
        return self


class Precision(LossScaling):
    model_config = ConfigDict(frozen=True)

    dtype: DType = "fp32"
