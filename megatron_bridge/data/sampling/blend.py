"""Data blending: the sources' weights, and which source supplies each position of a run.

The order is computed, never stored. A stage's period holds a known number of samples from each
source. Bisecting the period, and rounding the sources' counts each time so that they still add up,
reaches any position in a few dozen steps and keeps each count within a sample of its exact share.
"""

import bisect
import copy
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.config.references import import_reference
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.sources import Weight, read_weight
from megatron_bridge.core.progress import Source
from megatron_bridge.data.order import Ids
from megatron_bridge.errors import InputError, RecipeError

Shares = Sequence[Fraction]

# Longer than any run, and short enough for floats to hold its counts to a fraction of a sample.
_LONGEST_PERIOD = 1 << 44


class Anchor(NamedTuple):
    """Where the sources stand at a position. The order from there on needs nothing earlier."""

    start: int
    counts: Ids
    owed: NDArray[np.float64]
    """By what fraction of a sample each source is behind its exact share."""
    shares: Shares | None = None
    """If given, they replace the schedule's until that next changes."""


@dataclass(frozen=True)
class _Stage:
    """A span of constant weights: from `start` on, one pattern of sources repeats."""

    start: int
    before: Ids
    """How many samples each source has supplied before `start`."""
    per_period: Ids
    owed: NDArray[np.float64]
    """Each source's rounding error so far, carried over so that errors do not add up."""

    @property
    def period(self) -> int:
        return int(self.per_period.sum())

    def counts(self, start: int, stop: int) -> Ids:
        """A row for each position from `start` to `stop`, both included: the counts before it."""
        period = self.period
        rounds, places = np.divmod(np.arange(start, stop + 1) - self.start, period)
        wanted = np.unique(places)
        known, counts = np.array([0, period]), np.stack([0 * self.before, self.per_period])
        while True:
            above = np.searchsorted(known, wanted)
            gaps = np.unique(above[known[above] != wanted])
            if not len(gaps):
                within = counts[np.searchsorted(known, places)]
                return np.asarray(self.before + rounds[:, None] * self.per_period + within)
            middles = (known[gaps - 1] + known[gaps]) // 2
            exact = self.owed + self.per_period * (middles / period)[:, None]
            rounded = self._round(exact, middles, counts[gaps - 1], counts[gaps])
            known, counts = np.insert(known, gaps, middles), np.insert(counts, gaps, rounded, 0)

    def anchor_at(self, position: int) -> Anchor:
        counts = self.counts(position, position)[0]
        exact = self.owed + self.per_period * ((position - self.start) / self.period)
        return Anchor(position, counts, exact - (counts - self.before))

    def _round(self, exact: NDArray[np.float64], totals: Ids, least: Ids, most: Ids) -> Ids:
        """Round each row to integers that sum to its total and lie within its bounds."""
        # Frequent sources are rounded to the nearest first: they are soon due another sample.
        frequency = np.sqrt(self.per_period / self.period)
        counts: Ids = np.clip(np.floor(exact).astype(np.int64), least, most)
        while (missing := (totals - counts.sum(1))[:, None]).any():
            direction = np.sign(missing)
            can_move = np.where(missing > 0, counts < most, counts > least)
            gap = (exact - counts) * direction
            need = (gap - 0.5) * np.where((gap > 0) & (gap < 1), frequency, 1.0)
            by_need = np.argsort(np.where(can_move, -need, np.inf), axis=1, kind="stable")
            counts += direction * (can_move & (np.argsort(by_need, axis=1) < np.abs(missing)))
        return counts


def apportion(shares: Shares, total: int) -> list[int]:
    """Whole numbers in these proportions that add up to `total`."""
    scale = total / sum(shares)
    counts = [math.floor(share * scale) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: counts[i] - shares[i] * scale)
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


def _shortest_period(shares: Shares) -> int:
    """The fewest samples that give every source exactly its share: by size, one epoch."""
    whole = sum(shares)
    return min(math.lcm(*((share / whole).denominator for share in shares)), _LONGEST_PERIOD)


class Blend:
    """`stages` maps positions to the shares from there on. Stored runs rely on this exact order.

    With a `period`, any that many consecutive samples of a stage hold the same number from each
    source. No position depends on a later stage.
    """

    def __init__(self, stages: Mapping[int, Shares], period: int | None = None) -> None:
        self._schedule, self._starts, self._period = stages, sorted(stages), period
        sources = len(stages[0])
        self._anchor = Anchor(0, np.zeros(sources, np.int64), np.zeros(sources))
        self._stages = [self._stage_from(self._anchor)]

    def continued(self, anchor: Anchor) -> Self:
        """The blend with this schedule that begins at `anchor`, and knows no earlier position."""
        blend = copy.copy(self)
        blend._anchor, blend._stages = anchor, [self._stage_from(anchor)]
        return blend

    def anchor_at(self, position: int) -> Anchor:
        """Where the sources stand at `position`, with any shares that replace the schedule's."""
        if position == self._anchor.start:
            return self._anchor
        is_replaced = self._last_change(position) <= self._anchor.start
        anchor = self._stage_at(position - 1).anchor_at(position)
        return anchor._replace(shares=self._anchor.shares if is_replaced else None)

    def scheduled(self, position: int) -> Shares:
        return self._schedule[self._last_change(position)]

    def changes_at(self, position: int) -> bool:
        return position in self._schedule

    def check_shares(self, shares: Shares, sources: Sequence[Source]) -> None:
        """Raise if `fixed_shares` would round a source's share to nothing."""
        if self._period:
            _rounded_shares({0: shares}, sources, self._period)

    def counts(self, position: int) -> list[int]:
        """How many samples each source has supplied before `position`."""
        counts: list[int] = self._stage_at(position).counts(position, position)[0].tolist()
        return counts

    def take(self, position: int, count: int) -> tuple[Ids, Ids]:
        """The source at each of `count` positions, and how many samples it has supplied before."""
        if len(self._anchor.counts) == 1:
            first = self._anchor.counts[0] + position - self._anchor.start
            return np.zeros(count, np.int64), first + np.arange(count)
        stop = position + count
        sources, given = [], []
        for start, end in itertools.pairwise([position, *self._changes(position, stop - 1), stop]):
            counts = self._stage_at(start).counts(start, end)
            sources.append(np.diff(counts, axis=0).argmax(1))
            given.append(counts[np.arange(end - start), sources[-1]])
        return np.concatenate(sources), np.concatenate(given)

    def _last_change(self, position: int) -> int:
        return self._starts[bisect.bisect_right(self._starts, position) - 1]

    def _changes(self, after: int, up_to: int) -> list[int]:
        starts = self._starts
        return starts[bisect.bisect_right(starts, after) : bisect.bisect_right(starts, up_to)]

    def _stage_at(self, position: int) -> _Stage:
        """Stages are computed when first reached, so that a new anchor costs only one."""
        stages = self._stages
        if missing := self._changes(stages[-1].start, position):
            stages = list(stages)  # the prefetch thread may be here too
            for start in missing:
                stages.append(self._stage_from(stages[-1].anchor_at(start)))
            self._stages = stages
        return stages[bisect.bisect_right(stages, position, key=lambda each: each.start) - 1]

    def _stage_from(self, anchor: Anchor) -> _Stage:
        shares = anchor.shares or self.scheduled(anchor.start)
        length = self._period or (_LONGEST_PERIOD if anchor.start else _shortest_period(shares))
        per_period = np.array(apportion(shares, length))
        owed = 0.0 * per_period
        if self._period is None:  # a source whose weight is now 0 carries no error over
            owed = anchor.owed * (per_period > 0)
            owed -= math.fsum(owed) * (per_period / length)
        return _Stage(anchor.start, anchor.counts, per_period, owed)


def exact_shares(weights: Iterable[float]) -> Shares:
    """Parsed from text, as the recipe's are."""
    return [Fraction(str(weight)) for weight in weights]


def proportions(shares: Shares) -> list[float]:
    whole = sum(shares)
    return [float(share / whole) for share in shares]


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
    """A source's own weight multiplies the weight from the `data.blend` strategy."""
    strategy = config.strategy
    factors: Sequence[Weight] = [1] * len(sources)
    if ":" in strategy:
        factors = _custom_weights(strategy, sources)
    elif strategy in ("size", "temperature") and len(sources) > 1:
        if streams := [source.name for source in sources if source.size is None]:
            raise InputError(
                f"the size of the stream {streams[0]} is unknown. "
                "Give each source a weight, or set data.blend to even."
            )
        factors = [_tempered(source.size or 0, config.temperature or 1) for source in sources]
    weights = []
    for factor, source in zip(factors, config.train, strict=True):
        given, own = _schedule(factor), _schedule(1 if source.weight is None else source.weight)
        weights.append({start: _at(given, start) * _at(own, start) for start in given | own})
    return weights


def _tempered(size: int, temperature: float) -> Any:
    """In decimals, since the last bits of a float's power differ between machines."""
    return Context(prec=30).power(size, Context(prec=30).divide(1, Decimal(str(temperature))))


def _custom_weights(reference: str, sources: Sequence[Source]) -> list[Weight]:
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
    """Weights by start position. They are parsed from text, so that 0.1 is exactly a tenth."""
    pairs = weight.items() if isinstance(weight, dict) else [(0, weight)]
    return {start: Fraction(str(value)) for start, value in pairs}


def _at(schedule: Mapping[int, Fraction], position: int) -> Fraction:
    return schedule[max(start for start in schedule if start <= position)]


def _stages(weights: list[dict[int, Fraction]]) -> dict[int, Shares]:
    stages: dict[int, Shares] = {}
    shares = [Fraction(0)] * len(weights)
    last = None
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
