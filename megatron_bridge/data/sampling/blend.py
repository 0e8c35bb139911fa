"""Which source stands at each position of a run: computed, never stored.

A stage's period holds a known number of samples from each source. Halving it again and again, each
time rounding the sources' counts so that they still add up, reaches any position in a few dozen
steps and keeps each count within a sample of its exact share.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.order import Ids

Shares = Sequence[Fraction]

# Longer than any run, and short enough for floats to hold its counts to a fraction of a sample.
_LONGEST_PERIOD = 1 << 44


@dataclass(frozen=True)
class _Stage:
    """From `start` on, the same pattern over and over."""

    start: int
    before: Ids
    """How many samples each source has given by `start`."""
    per_period: Ids
    owed: NDArray[np.float64]
    """What rounding has cost each source so far, so that it does not add up over stages."""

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

    def _round(self, exact: NDArray[np.float64], totals: Ids, least: Ids, most: Ids) -> Ids:
        """Each row to whole numbers that have its total and lie within its bounds."""
        # A frequent source that is rounded the far way is soon due, and may then find no room.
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
    """After it every source has had exactly its share: by size, that is one epoch."""
    whole = sum(shares)
    return min(math.lcm(*((share / whole).denominator for share in shares)), _LONGEST_PERIOD)


class Blend:
    """`stages` maps positions to the shares from there on. Stored runs rely on this exact order.

    With a `period`, any that many consecutive samples of a stage hold the same number from each
    source. No position depends on a later stage.
    """

    def __init__(self, stages: Mapping[int, Shares], period: int | None = None) -> None:
        self._stages: list[_Stage] = []
        for start, shares in sorted(stages.items()):
            length = period or (_LONGEST_PERIOD if start else _shortest_period(shares))
            per_period = np.array(apportion(shares, length))
            before, owed = 0 * per_period, 0.0 * per_period
            if self._stages:
                last = self._stages[-1]
                before = last.counts(start, start)[0]
                exact = last.owed + last.per_period * ((start - last.start) / last.period)
                if period is None:  # a source that now sits out is owed nothing
                    owed = (exact - (before - last.before)) * (per_period > 0)
                    owed -= math.fsum(owed) * (per_period / length)
            self._stages.append(_Stage(start, before, per_period, owed))
        self._starts = [stage.start for stage in self._stages]

    def counts(self, position: int) -> list[int]:
        """How many samples each source has given before `position`."""
        counts: list[int] = self._stage_at(position).counts(position, position)[0].tolist()
        return counts

    def take(self, position: int, count: int) -> tuple[Ids, Ids]:
        """The source of each position from this one on, and how many it has given before."""
        stop = position + count
        edges = [position, *(start for start in self._starts if position < start < stop), stop]
        sources, given = [], []
        for start, end in itertools.pairwise(edges):
            counts = self._stage_at(start).counts(start, end)
            sources.append(np.diff(counts, axis=0).argmax(1))
            given.append(counts[np.arange(end - start), sources[-1]])
        return np.concatenate(sources), np.concatenate(given)

    def _stage_at(self, position: int) -> _Stage:
        return self._stages[bisect.bisect_right(self._starts, position) - 1]
