"""From a recipe's weights, or a user's function, to the shares of a blend."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from megatron_bridge.config.references import import_reference
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.sources import Weight, read_weight
from megatron_bridge.core.progress import Source
from megatron_bridge.data.sampling.blend import Blend, Shares, apportion
from megatron_bridge.errors import InputError, RecipeError


def make_blend(
    config: DataConfig, sources: Sequence[Source], batch_sizes: Sequence[int], notes: list[str]
) -> Blend:
    try:
        stages = _stages(_weights(config, sources))
        period = math.gcd(*batch_sizes) if config.fixed_shares is True else config.fixed_shares
        if period:
            stages = {-(-start // period) * period: shares for start, shares in stages.items()}
            notes += _rounded_shares(stages, sources, period)[:3]
    except InputError as error:
        raise RecipeError(f"data.blend: {error}") from None
    return Blend(stages, period or None)


def _weights(config: DataConfig, sources: Sequence[Source]) -> list[dict[int, Fraction]]:
    """A source's own weight multiplies what the strategy gives it."""
    strategy = config.strategy
    factors: Sequence[Weight] = [1] * len(sources)
    if ":" in strategy:
        factors = _ask(strategy, sources)
    elif strategy in ("size", "temperature") and len(sources) > 1:
        if streams := [source.name for source in sources if source.size is None]:
            raise InputError(
                f"the size of the stream {streams[0]} is unknown. "
                "Give each source a weight, or set data.blend to even."
            )
        factors = [_tempered(source.size or 0, config.temperature or 1) for source in sources]
    weights = []
    for factor, source in zip(factors, config.train, strict=True):
        both = _schedule(factor), _schedule(1 if source.weight is None else source.weight)
        starts = both[0].keys() | both[1].keys()
        weights.append({start: math.prod(_at(each, start) for each in both) for start in starts})
    return [{start: Fraction(weight) for start, weight in each.items()} for each in weights]


def _tempered(size: int, temperature: float) -> Any:
    """In decimals, since the last bits of a float's power differ between machines."""
    return Context(prec=30).power(size, Context(prec=30).divide(1, Decimal(str(temperature))))


def _ask(reference: str, sources: Sequence[Source]) -> list[Weight]:
    function = import_reference(reference)
    shape = "Return a weight for each source, in order: a number, or a schedule by samples."
    if not callable(function):
        raise InputError(f"{reference} is not a function of the sources.")
    weights = function(tuple(sources))
    with suppress(TypeError, ValueError):
        read = list(map(read_weight, weights))
        if len(read) == len(sources) and not isinstance(weights, Mapping):
            return read
    raise InputError(f"{reference} returned {weights!r:.80}. {shape}")


def _schedule(weight: Any) -> dict[int, Fraction]:
    """By way of text, so that 0.1 is a tenth."""
    pairs = weight.items() if isinstance(weight, dict) else [(0, weight)]
    return {start: Fraction(str(value)) for start, value in pairs}


def _at(schedule: Mapping[int, Fraction], position: int) -> Fraction:
    return schedule[max(start for start in schedule if start <= position)]


def _stages(weights: list[dict[int, Fraction]]) -> dict[int, Shares]:
    stages: dict[int, Shares] = {}
    shares, last = [Fraction(0)] * len(weights), None
    for start in sorted(set[int]().union(*weights)):
        shares = [each.get(start, share) for each, share in zip(weights, shares, strict=True)]
        if not any(shares):
            raise InputError(f"from {start} samples on, every weight is 0. Raise one.")
        if shares != last:
            stages[start] = last = shares
    return stages


def _rounded_shares(
    stages: Mapping[int, Shares], sources: Sequence[Source], period: int
) -> list[str]:
    notes = []
    for shares in stages.values():
        for source, share, count in zip(sources, shares, apportion(shares, period), strict=True):
            if share and not count:
                raise InputError(
                    f"with fixed_shares, {source.name} would get none of every {period} samples. "
                    "Raise its weight or the batch size, or set data.fixed_shares=false."
                )
            if abs(count / period - (exact := float(share / sum(shares)))) > 0.01 * exact:
                notes.append(
                    f"with data.fixed_shares, {source.name} gets {count} of every {period} "
                    f"samples: {count / period:.1%} in place of {exact:.1%}."
                )
    return notes
