"""Counts such as `50k`, and intervals such as `"1B tokens"` or `"30 min"`."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import core_schema

from megatron_bridge import limits
from megatron_bridge.errors import InputError

Unit = Literal["steps", "samples", "tokens", "epochs", "seconds"]

NUMBER = r"(?P<number>(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,4})?)"
_AMOUNT = re.compile(NUMBER + r"(?P<scale>[kKMBT](?![a-zA-Z]))?\s*(?P<unit>[a-zA-Z]*)")
_SCALES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_UNITS: dict[str, tuple[Unit, int]] = {
    **dict.fromkeys(["", "step", "steps", "iters", "iterations"], ("steps", 1)),
    **dict.fromkeys(["sample", "samples"], ("samples", 1)),
    **dict.fromkeys(["token", "tokens"], ("tokens", 1)),
    **dict.fromkeys(["epoch", "epochs"], ("epochs", 1)),
    **dict.fromkeys(["s", "sec", "second", "seconds"], ("seconds", 1)),
    **dict.fromkeys(["min", "mins", "minute", "minutes"], ("seconds", 60)),
    **dict.fromkeys(["h", "hour", "hours"], ("seconds", 3600)),
}


def _split_amount(value: object) -> tuple[Decimal, str] | None:
    if isinstance(value, int | float) and abs(value) >= limits.TOO_MANY_DIGITS:
        return Decimal(limits.TOO_MANY_DIGITS * (1 if value > 0 else -1)), ""  # `str` may fail
    text = str(value).strip()
    if len(text) > 10 * limits.DIGITS.most and text[0].isdigit():
        raise ValueError(limits.DIGITS.problem())
    match = _AMOUNT.fullmatch(text)
    if match is None:
        return None
    return Decimal(match["number"]) * _SCALES[match["scale"] or ""], match["unit"].lower()


def parse_integer(value: object) -> int:
    """A whole number, also when written as `1e6`, `50k`, `1.5M`, `2B` or `1T`."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    amount = _split_amount(value)
    if amount is None or amount[1] or amount[0] != int(amount[0]):
        raise ValueError(f"expected a whole number such as 4096, 1e6 or 50k, not {value!r:.200}")
    return int(amount[0])


def parse_count(value: object) -> int:
    return limits.COUNT(parse_integer(value))


Count = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
Seed = Annotated[int, Field(ge=0), BeforeValidator(parse_integer), AfterValidator(limits.SEED)]


def up_to(limit: limits.Limit) -> BeforeValidator:
    """Gives a count a limit of its own: `Annotated[PositiveCount, up_to(limits.LAYERS)]`."""
    return BeforeValidator(lambda value: limit(parse_integer(value)))


def parse_seconds(value: object) -> float:
    """A number of seconds, or a time with its unit: `"30 min"`, `"4 h"`."""
    parts = _split_amount(value)
    if parts is not None and parts[1] in _UNITS:
        amount, written_unit = parts
        unit, factor = _UNITS[written_unit]
        if amount > 0 and (unit == "seconds" or not written_unit):
            return limits.SECONDS(float(amount * factor))
    raise ValueError(f'expected a time such as 90 (seconds), "30 min" or "4 h", not {value!r}')


Seconds = Annotated[float, BeforeValidator(parse_seconds)]


@dataclass(frozen=True)
class Interval:
    """An amount of training: steps, samples, tokens, epochs or seconds.

    An option of this type accepts whatever `parse` accepts.
    """

    amount: float
    """Above 0. It may be fractional only for epochs and seconds."""
    unit: Unit = "steps"
    """The unit of `amount`."""

    def __post_init__(self) -> None:
        is_positive = isinstance(self.amount, int | float) and 0 < self.amount < math.inf
        if not is_positive or self.unit not in get_args(Unit):
            raise InputError(
                f"expected a positive number and one of {', '.join(get_args(Unit))}, not "
                f"{self.amount!r} and {self.unit!r}. For text, use Interval.parse."
            )
        (limits.SECONDS if self.unit == "seconds" else limits.COUNT).check(self.amount)
        if self.amount % 1 and self.unit not in ("epochs", "seconds"):
            raise InputError(f"expected a whole number of {self.unit}, not {self.amount!r}.")

    @classmethod
    def parse(cls, value: object) -> "Interval":
        """Read `100`, `"50k samples"`, `"1B tokens"`, `"2 epochs"` or `"30 min"`."""
        if isinstance(value, Interval):
            return value
        parts = _split_amount(value)
        if parts is None or parts[1] not in _UNITS or parts[0] <= 0:
            raise ValueError(
                'expected a positive interval such as 100 (steps), "50k samples", '
                f'"1B tokens", "2 epochs" or "30 min", not {value!r}'
            )
        unit, factor = _UNITS[parts[1]]
        amount = parts[0] * factor
        return cls(int(amount) if amount == int(amount) else float(amount), unit)

    def __str__(self) -> str:
        return f"{self.amount} {self.unit}"

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        written = core_schema.union_schema([core_schema.int_schema(), core_schema.str_schema()])
        return core_schema.no_info_plain_validator_function(
            cls.parse,
            json_schema_input_schema=written,
            serialization=core_schema.to_string_ser_schema(),
        )


@dataclass(frozen=True)
class Steps:
    """One or more ranges of steps. An option of this type accepts whatever `parse` accepts."""

    windows: tuple[range, ...]
    """The ranges of consecutive steps. Steps count from 1."""

    def __post_init__(self) -> None:
        if not isinstance(self.windows, tuple) or not all(
            isinstance(each, range) and each.step == 1 and 0 < each.start < each.stop
            for each in self.windows
        ):
            raise InputError(
                f"expected a tuple of ranges of steps from 1 on, not {self.windows!r}. "
                "For text or a number, use Steps.parse."
            )

    @classmethod
    def parse(cls, value: object) -> "Steps":
        """Read `10`, `"10-12"`, `"10-12, 5k"` or a list of those. Both ends are included."""
        if isinstance(value, Steps):
            return value
        if isinstance(value, int | float):
            limits.COUNT.check(value)
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        windows = []
        for part in text.split(","):
            try:
                ends = [parse_integer(end) for end in part.split("-", 1)]
            except ValueError:
                ends = [0]
            if not 0 < ends[0] <= ends[-1]:
                raise ValueError(
                    f'expected steps from 1 on, such as 10 or "10-12, 5k", not {value!r}'
                )
            windows.append(range(ends[0], limits.COUNT(ends[-1]) + 1))
        return cls(tuple(windows))

    def __contains__(self, step: int) -> bool:
        return any(step in window for window in self.windows)

    def __str__(self) -> str:
        return ", ".join(f"{w[0]}-{w[-1]}" if len(w) > 1 else str(w[0]) for w in self.windows)

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        one = core_schema.union_schema([core_schema.int_schema(), core_schema.str_schema()])
        return core_schema.no_info_plain_validator_function(
            cls.parse,
            json_schema_input_schema=core_schema.union_schema([one, core_schema.list_schema(one)]),
            serialization=core_schema.to_string_ser_schema(),
        )
