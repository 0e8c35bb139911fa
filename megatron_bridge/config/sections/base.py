"""The base class of the recipe's sections, and the value types that they share."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from megatron_bridge.config.options import Options

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Split = Literal["train", "valid", "test"]


class Section(Options):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def keys_given(section: Options, *keys: str) -> list[str]:
    """The `keys` whose value in `section` is not None."""
    return [key for key in keys if getattr(section, key) is not None]
