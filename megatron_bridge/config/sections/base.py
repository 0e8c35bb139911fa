"""The base class of the recipe's sections, and the value types that they share."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from megatron_bridge import limits
from megatron_bridge.config.options import Options
from megatron_bridge.config.units import PositiveCount, up_to

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Split = Literal["train", "valid", "test"]

Layers = Annotated[PositiveCount, up_to(limits.LAYERS)]
Width = Annotated[PositiveCount, up_to(limits.WIDTH)]
FFNWidth = Annotated[PositiveCount, up_to(limits.FFN_WIDTH)]
Heads = Annotated[PositiveCount, up_to(limits.HEADS)]
SequenceLength = Annotated[PositiveCount, up_to(limits.SEQUENCE)]
RankCount = Annotated[PositiveCount, up_to(limits.RANKS)]


class Section(Options):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def keys_given(section: Options, *keys: str) -> list[str]:
    """The `keys` whose value in `section` is not None."""
    return [key for key in keys if getattr(section, key) is not None]
