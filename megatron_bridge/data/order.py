"""Shuffling: maps each position in a run to a sample's index, without storing a permutation."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.seeds import derive_seed

Ids = NDArray[np.int64]
Skipped = Sequence[tuple[int, int]]

PADDING = -1
"""The id of a row that only fills a microbatch."""

_ROUNDS = 6
_BLOCK = 4096


class DataOrder:
    """Shuffles all the samples anew in each epoch, with a Feistel network.

    Any position takes constant time and memory. Stored runs rely on this exact order.
    """

    def __init__(self, seed: int, size: int) -> None:
        self._keys = [np.uint64(derive_seed(seed, "data order", i)) for i in range(_ROUNDS)]
        self._size = size
        self._half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
        self._start, self._ids = 0, np.empty(0, np.int64)

    def take(self, position: int, count: int) -> Ids:
        """The ids of the `count` samples from `position` on."""
        if not self._start <= position <= self._start + len(self._ids) - count:
            # NumPy's overhead is the same for a step's worth of ids as for thousands.
            positions = np.arange(position, position + max(count, _BLOCK))
            self._start, self._ids = position, self.at(positions)
        return self._ids[position - self._start :][:count].copy()

    def at(self, positions: Ids) -> Ids:
        epochs, ids = np.divmod(positions.astype(np.uint64), np.uint64(self._size))
        tweaks = _mix(epochs)
        # Cycle walking: the network permutes a power of four, so repeat until ids are in range.
        pending = np.arange(len(ids))
        while len(pending):
            ids[pending] = self._feistel(ids[pending], tweaks[pending])
            pending = pending[ids[pending] >= self._size]
        return ids.astype(np.int64)

    def _feistel(self, ids: NDArray[np.uint64], tweaks: NDArray[np.uint64]) -> NDArray[np.uint64]:
        bits = np.uint64(self._half_bits)
        mask = np.uint64((1 << self._half_bits) - 1)
        left, right = ids >> bits, ids & mask
        for key in self._keys:
            left, right = right, (left + _mix(right + (tweaks ^ key))) & mask
        return np.asarray((left << bits) | right)


class LocalOrder(DataOrder):
    """Shuffles runs of neighbouring samples, and then shuffles within each `window` of samples.

    Consecutive steps then read only a few chunks of a store, however large the store is.
    """

    _RUNS_PER_WINDOW = 64

    def __init__(self, seed: int, size: int, window: int) -> None:
        super().__init__(seed, size)
        window = min(window, size)
        self._run = max(1, window // self._RUNS_PER_WINDOW)
        self._window = window // self._run * self._run
        sizes = size // self._run, self._window, size % self._window or 1
        self._runs, self._within, self._within_last = (
            DataOrder(derive_seed(seed, "local", index), each) for index, each in enumerate(sizes)
        )

    def at(self, positions: Ids) -> Ids:
        epochs, places = np.divmod(positions, self._size)
        windows, rest = divmod(self._size, self._window)
        offsets = places % self._window
        shuffled = np.where(
            places < windows * self._window,
            self._within.at(epochs * windows * self._window + places),
            self._within_last.at(epochs * rest + offsets),
        )
        runs, inside = np.divmod(places - offsets + shuffled, self._run)
        whole = self._size // self._run  # a short run at the end stays there
        moved = np.where(runs < whole, self._runs.at(epochs * whole + runs), runs)
        return np.asarray(moved * self._run + inside)


def position_of(samples: int, skipped: Skipped) -> int:
    """The position in the order after `samples` samples, given the skipped ranges of positions."""
    position, passed = samples, 0
    for start, stop in sorted(skipped):
        start = max(start, passed)
        if start <= position and start < stop:
            position, passed = position + stop - start, stop
    return position


def kept_ranges(samples: int, count: int, skipped: Skipped) -> Iterator[tuple[int, int]]:
    """The positions of the `count` samples after a run's first `samples`, as starts and counts."""
    while count:
        position = position_of(samples, skipped)
        length = min([count, *(a - position for a, b in skipped if position < a < b)])
        yield position, length
        samples, count = samples + length, count - length


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    mixed = values.copy()
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def spread_evenly(start: int, stop: int, count: int, size: int) -> Ids:
    """Items `start:stop` of `count` ids spread evenly over `size`, followed by padding."""
    ids = [place * size // count if place < count else PADDING for place in range(start, stop)]
    return np.array(ids, dtype=np.int64)
