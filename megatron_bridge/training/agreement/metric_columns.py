"""Lays out the metrics as rows of numbers that an all-reduce can combine, and reads them back."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.errors import InputError
from megatron_bridge.training.agreement.metrics import MetricKey, Tally

_ABSENT, _NAN = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_NOTHING = Tally("sum")


class MetricColumns:
    """The metrics that any rank has logged in this job, in the same order on all ranks."""

    def __init__(self) -> None:
        self._known: dict[str, MetricKey] = {}
        self._summed: list[MetricKey] = []
        self._extreme: list[MetricKey] = []

    def __len__(self) -> int:
        return len(self._known)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, MetricKey) and self._known.get(key.name) == key

    def in_order(self, names: Iterable[str]) -> list[str]:
        """As they first appeared, so that every line of metrics has the same order."""
        places = {name: place for place, name in enumerate(self._known)}
        return sorted(names, key=lambda name: places.get(name, len(places)))

    def unknown(self, keys: Iterable[MetricKey]) -> list[MetricKey]:
        return [key for key in keys if key not in self]

    def add(self, key: MetricKey) -> None:
        if (known := self._known.setdefault(key.name, key)) != key:
            raise InputError(
                f"the metric {key.name!r} is logged with reduce={known.reduce!r} and with "
                f"reduce={key.reduce!r}. Use one of them, or two names."
            )
        (self._extreme if key.is_extreme else self._summed).append(key)

    def sums(self, logged: Mapping[MetricKey, Tally]) -> NDArray[np.float64]:
        """The row to add up: each total and weight, as its 24 leading bits and the remainder.

        The order in which an all-reduce adds depends on a number's place in the row, which a resume
        changes. Sums of the leading bits are exact, so that order does not show in the result.
        """
        tallies = (logged.get(key, _NOTHING) for key in self._summed)
        values = np.array([(each.total, each.weight) for each in tallies], np.float64).ravel()
        is_finite = np.isfinite(values)
        leading = np.where(is_finite, (values.view(np.int64) >> 29 << 29).view(np.float64), values)
        remainder = np.subtract(values, leading, out=np.zeros_like(values), where=is_finite)
        return np.concatenate([leading, remainder])

    def read_sums(self, row: NDArray[np.float64]) -> Iterator[tuple[str, Tally]]:
        pairs = row.reshape(2, -1).sum(axis=0).reshape(-1, 2).tolist()
        for key, (total, weight) in zip(self._summed, pairs, strict=True):
            if weight:
                yield key.name, Tally(key.reduce, total, weight)

    def extremes(self, logged: Mapping[MetricKey, Tally]) -> NDArray[np.int64]:
        """The row to take the maximum of, as integers: back ends disagree on a maximum with NaN."""
        tallies = [logged.get(key, _NOTHING) for key in self._extreme]
        values = np.array([-t.total if t.reduce == "min" else t.total for t in tallies], np.float64)
        row = np.where(np.isnan(values), _NAN, _flip_negatives(values.view(np.int64)))
        return np.where([bool(each.weight) for each in tallies], row, _ABSENT)

    def read_extremes(self, row: NDArray[np.int64]) -> Iterator[tuple[str, Tally]]:
        values = _flip_negatives(row).view(np.float64).tolist()
        for key, value, is_there in zip(self._extreme, values, row != _ABSENT, strict=True):
            if is_there:
                yield key.name, Tally(key.reduce, -value if key.reduce == "min" else value, 1.0)


def _flip_negatives(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Turns the bits of floats into integers that sort as the floats do, and back."""
    return np.where(bits < 0, bits ^ _NAN, bits)
