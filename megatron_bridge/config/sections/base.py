"""The base class of the recipe's sections, and the value types that they share."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, TypeAdapter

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


def _read_layer_pattern(written: object) -> int | tuple[int, ...]:
    if type(written) is not bool and isinstance(written, int | float | str):
        return _COUNT.validate_python(written)
    if isinstance(written, list | tuple) and all(each in (0, 1) for each in written):
        return tuple(map(int, written))
    raise ValueError(f"expected a number, or a 0 or 1 for each layer, not {written!r:.200}")


_COUNT: TypeAdapter[int] = TypeAdapter(PositiveCount, config=ConfigDict(defer_build=True))
LayerPattern = Annotated[
    int | tuple[int, ...],
    PlainValidator(_read_layer_pattern, json_schema_input_type=int | list[Literal[0, 1]]),
    PlainSerializer(lambda pattern: pattern),
]
"""A period, or a mark for each layer."""


class Section(Options):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def keys_given(section: Options, *keys: str) -> list[str]:
    """The `keys` whose value in `section` is not None."""
    return [key for key in keys if getattr(section, key) is not None]
