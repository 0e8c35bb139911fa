"""`Term`, the base class of loss terms; `Loss`, their weighted sum; and weight schedules."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import ConfigDict, InstanceOf, WrapValidator, model_validator

from megatron_bridge.config.options import PythonOptions
from megatron_bridge.config.sections.base import Section, keys_given
from megatron_bridge.config.sections.loss import DTypePolicy, LossConfig
from megatron_bridge.config.units import Count
from megatron_bridge.core.names import free_name, snake_case
from megatron_bridge.core.progress import Progress
from megatron_bridge.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.core.batch import Predictions
    from megatron_bridge.core.run import Run


_SHAPES = ("linear", "cosine", "piecewise")


class Schedule(PythonOptions, Section):
    """A schedule for a term's weight: weights at points of the run, and how to interpolate them.

    The weight is constant before the first point and after the last.
    """

    linear: dict[Count, float] | None = None
    """A mapping from points to weights, interpolated linearly."""
    cosine: dict[Count, float] | None = None
    """A mapping from points to weights, interpolated by half a cosine wave."""
    piecewise: dict[Count, float] | None = None
    """A mapping from points to weights. Each weight holds until the next point."""
    unit: Literal["steps", "samples", "tokens"] = "steps"
    """The unit of the points. A step's weight depends on what was consumed before that step."""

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


def _read_weight(written: Any, validate: Any) -> float | Schedule:
    """Choose the type by the value's form, since a union would report the errors of both."""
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


def _product(first: float | Schedule, second: float | Schedule) -> float | Schedule:
    if not isinstance(first, Schedule):
        return _product(second, first) if isinstance(second, Schedule) else first * second
    if isinstance(second, Schedule):
        raise InputError("a term has one schedule. Multiply it by a number, or join the two.")
    (shape,) = keys_given(first, *_SHAPES)
    points = {start: weight * second for start, weight in getattr(first, shape).items()}
    return first.model_copy(update={shape: points})


class Term(PythonOptions):
    """A per-token loss term. Typed fields are its options, in Python and in the recipe."""

    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())

    weight: Weight = 1.0
    """The term's coefficient: a number, or a schedule such as `{linear: {0: 0, 1k: 1}}`."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        """The reasons why this term cannot work with `recipe`, reported before any rank starts."""
        return ()

    def setup(self, run: Run) -> None:
        """Called once before the first batch, on the ranks that compute the loss."""

    def per_token(self, predictions: Predictions) -> Tensor:
        """The loss, shaped like `predictions.batch.loss_mask`. It must not mix samples."""
        raise NotImplementedError

    def named(self, name: str) -> Loss:
        """A `Loss` of this term, logged under `name` instead of the class's name."""
        return Loss(terms={name: self})

    def __loss_section__(self) -> dict[str, Any]:
        return as_loss(self).__loss_section__()

    def __add__(self, other: Term | Loss) -> Loss:
        return as_loss(self) + other

    def __radd__(self, other: int) -> Loss:
        return other + as_loss(self)

    def __mul__(self, factor: float | Schedule) -> Self:
        if not isinstance(factor, Real | Schedule):
            return NotImplemented
        factor = factor if isinstance(factor, Schedule) else float(factor)
        if isinstance(factor, float) and not math.isfinite(factor):
            raise InputError(f"a term cannot be multiplied by {factor}. Give a finite number.")
        return self.model_copy(update={"weight": _product(self.weight, factor)})

    __rmul__ = __mul__


class Loss(PythonOptions):
    """A weighted sum of named terms. Build one with `+` and `*`, then use `with_options`."""

    terms: dict[str, InstanceOf[Term]]
    """The terms, by their names in the metrics."""
    normalize_weights: bool = False
    """Divide the terms' weights by their sum in each step."""
    dtype_policy: DTypePolicy = LossConfig.model_fields["dtype_policy"].default
    """What to do when a prediction and its target differ in dtype: cast one to the other's dtype,
    or with `strict` raise an error. A term may override it."""

    def with_options(
        self, *, normalize_weights: bool | None = None, dtype_policy: DTypePolicy | None = None
    ) -> Loss:
        """A copy with the given options changed."""
        normalizes = self.normalize_weights if normalize_weights is None else normalize_weights
        policy = self.dtype_policy if dtype_policy is None else dtype_policy
        return Loss(terms=self.terms, normalize_weights=normalizes, dtype_policy=policy)

    def __loss_section__(self) -> dict[str, Any]:
        """The equivalent `loss` section of a recipe, with the terms still as objects."""
        return vars(self) | {"terms": {"cross_entropy": False, **self.terms}}

    def __add__(self, other: Term | Loss) -> Loss:
        if not isinstance(other, Term | Loss):
            return NotImplemented
        other = as_loss(other)
        terms = dict(self.terms)
        for name, term in other.terms.items():
            terms[free_name(name, terms)] = term
        ours = self.model_dump(exclude={"terms"}, exclude_defaults=True)
        theirs = other.model_dump(exclude={"terms"}, exclude_defaults=True)
        if ours and theirs and ours != theirs:
            raise InputError("these losses have different options. Set them on their sum.")
        return Loss(terms=terms, **ours | theirs)

    def __radd__(self, other: int) -> Loss:
        """For `sum`, which starts at 0."""
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float | Schedule) -> Loss:
        terms = {name: term * factor for name, term in self.terms.items()}
        return self.model_copy(update={"terms": terms})

    __rmul__ = __mul__


def as_loss(given: Term | Loss) -> Loss:
    """Wrap a single term in a `Loss`, named after the term's class."""
    if not isinstance(given, Term | Loss):
        raise InputError(f"expected a loss such as CrossEntropy() + ZLoss(), not {given!r}.")
    return given if isinstance(given, Loss) else given.named(snake_case(type(given).__name__))


def weights_at(loss: Loss, progress: Progress) -> dict[str, float]:
    weights = {
        name: term.weight.at(progress) if isinstance(term.weight, Schedule) else term.weight
        for name, term in loss.terms.items()
    }
    total = sum(weights.values()) if loss.normalize_weights else 1.0
    if total <= 0:
        raise InputError(
            f"after step {progress.step} the loss's weights add up to {total}, so they cannot "
            "be normalised. Keep their sum above 0."
        )
    return {name: weight / total for name, weight in weights.items()}
