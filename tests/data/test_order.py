import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron_bridge.data.order import DataOrder, LocalOrder, kept_ranges


@given(seed=st.integers(0, 2**40), size=st.integers(1, 5000), epoch=st.integers(0, 10**6))
def test_every_epoch_holds_every_sample_once(seed, size, epoch):
    assert sorted(DataOrder(seed, size).take(epoch * size, size)) == list(range(size))


@given(size=st.integers(1, 300), counts=st.lists(st.integers(1, 3000), min_size=1, max_size=6))
def test_a_position_has_its_sample_however_it_is_reached(size, counts):
    whole, order = DataOrder(1, size).take(0, sum(counts)), DataOrder(1, size)
    pieces = list(zip(np.cumsum([0, *counts[:-1]]).tolist(), counts, strict=True))
    for start, count in pieces + pieces[::-1]:
        assert (order.take(start, count) == whole[start : start + count]).all()


def test_epochs_and_seeds_are_unrelated_shuffles():
    size = 10_000
    orders = [
        np.arange(size),
        *DataOrder(0, size).take(0, 2 * size).reshape(2, -1),
        DataOrder(1, size).take(0, size),
    ]
    orders.append(np.roll(orders[1], 1))
    assert np.abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 0.04


@given(size=st.integers(1, 3000), window=st.integers(1, 900), epoch=st.integers(0, 10**6))
def test_a_local_order_holds_every_sample_once_too(size, window, epoch):
    assert sorted(LocalOrder(1, size, window).take(epoch * size, size)) == list(range(size))


def test_a_window_mixes_64_runs_from_all_over_the_source():
    order = LocalOrder(1, 10**9 + 7, 6400)
    ids, later = order.take(0, 6400), order.take(10**9 + 7, 6400)
    assert len(set(ids // 100)) == 64
    assert np.ptp(ids) > 9e8
    assert (np.diff(ids // 100) != 0).mean() > 0.95
    assert not set(ids) & set(later)


def test_the_order_never_changes_between_releases():
    assert DataOrder(1234, 10).take(0, 12).tolist() == [9, 7, 1, 5, 2, 3, 4, 8, 6, 0, 7, 8]
    assert DataOrder(1234, 10**12).take(10**15, 2).tolist() == [906690800642, 95186158885]


@given(
    skipped=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), max_size=5),
    samples=st.integers(0, 50),
    count=st.integers(1, 30),
)
def test_skipped_ranges_drop_out_of_the_order_however_they_overlap(skipped, samples, count):
    ranges, order = [(start, start + length) for start, length in skipped], DataOrder(3, 17)
    kept = [i for at, i in enumerate(order.take(0, 200)) if not any(a <= at < b for a, b in ranges)]
    taken = [i for each in kept_ranges(samples, count, ranges) for i in order.take(*each)]
    assert taken == kept[samples : samples + count]
