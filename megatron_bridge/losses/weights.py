"""A term's weight: a number, or one that changes over the run."""

import bisect
import math
from typing import Annotated, Any, Literal, Self

from pydantic import WrapValidator, model_validator

from megatron_bridge.config.options import MadeInPython
from megatron_bridge.config.sections.base import Section, keys_given
from megatron_bridge.config.units import Count
from megatron_bridge.core.progress import Progress
from megatron_bridge.errors import InputError

_SHAPES = ("linear", "cosine", "piecewise")


class Schedule(MadeInPython, Section):
    """Weights at some points of the run, under the name of what happens between them.

    Before the first point and after the last, the weight is that point's.
    """

    linear: dict[Count, float] | None = None
    """Weights by the point at which they are reached, with straight lines between them."""
    cosine: dict[Count, float] | None = None
    """Weights by the point at which they are reached, with half a cosine wave between them."""
    piecewise: dict[Count, float] | None = None
    """Weights by the point from which they hold, each until the next."""
    unit: Literal["steps", "samples", "tokens"] = "steps"
    """What the points count. A step has the weight at what was consumed before it."""

    def at(self, progress: Progress) -> float:
        """The weight for the step that follows `progress`."""
        (shape,) = keys_given(self, *_SHAPES)
        points: dict[int, float] = getattr(self, shape)
        now = progress.step if self.unit == "steps" else getattr(progress, self.unit)
        starts = sorted(points)
        passed = bisect.bisect_right(starts, now)
        if shape == "piecewise" or passed in (0, len(starts)):
            return points[starts[max(passed - 1, 0)]]
        start, end = starts[passed - 1 : passed + 1]
        share: float = (now - start) / (end - start)
        if shape == "cosine":
            share = (1 - math.cos(math.pi * share)) / 2
        return points[start] + share * (points[end] - points[start])

    @model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        given = keys_given(self, *_SHAPES)
        if len(given) != 1 or not getattr(self, given[0]):
            raise ValueError(
                "give one of linear, cosine and piecewise, as in linear: {0: 0, 1k: 1}"
            )
        return self


def _read_weight(written: Any, validate: Any) -> "float | Schedule":
    """By its form, since a union would report the faults of both."""
    if isinstance(written, dict):
        if any(str(key)[:1].isdigit() for key in written):
            raise ValueError(f"say what happens between the points, as in {{linear: {written}}}")
        return Schedule(**written)
    if isinstance(written, Schedule):
        return written
    try:
        if not isinstance(written, bool) and math.isfinite(float(written)):
            return float(written)
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"expected a number, or a schedule such as {{linear: {{0: 0, 1k: 1}}}}, not {written!r}"
    )


Weight = Annotated[float | Schedule, WrapValidator(_read_weight)]


def product(first: float | Schedule, second: float | Schedule) -> float | Schedule:
    if not isinstance(first, Schedule):
        return _scaled(second, first) if isinstance(second, Schedule) else first * second
    if isinstance(second, Schedule):
        raise InputError("a term has one schedule. Multiply it by a number, or join the two.")
    return _scaled(first, second)


def _scaled(schedule: Schedule, factor: float) -> Schedule:
    (shape,) = keys_given(schedule, *_SHAPES)
    points = {start: weight * factor for start, weight in getattr(schedule, shape).items()}
    return schedule.model_copy(update={shape: points})
