from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_bridge import RecipeError, Source
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.data.sampling.blend import Blend, make_blend
from megatron_bridge.data.sampling.sampler import Sampler

weight = st.one_of(st.integers(1, 30), st.floats(1e-7, 1e-3), st.floats(0.01, 100))
weights = st.lists(weight, min_size=2, max_size=12)


def shares(values):
    return [Fraction(str(value)) for value in values]


def worst_stretch(sources, exact):
    """The largest error in any source's count, between any two positions."""
    errors = np.cumsum([0 * exact[0], *(np.eye(exact.shape[1])[sources] - exact)], axis=0)
    return np.ptp(errors, axis=0).max()


@given(weights=weights, start=st.sampled_from([0, 10**9 + 17]))
@example(weights=[45, 30, *[0.05] * 100], start=0)
def test_shares_hold_within_two_samples_over_any_stretch(weights, start):
    sources, _ = Blend({0: shares(weights)}).take(start, 2000)
    assert worst_stretch(sources, np.tile(np.divide(weights, sum(weights)), (2000, 1))) <= 2


def test_a_weight_of_one_in_a_billion_gets_its_samples():
    blend = Blend({0: shares([1, 0.5, 1.5e-9])})
    for billions in (1, 7, 1000):
        assert abs(blend.counts(billions * 10**9)[2] - billions) <= 1


@pytest.mark.slow
def test_rounding_does_not_add_up_over_the_stages_of_a_schedule():
    values = np.random.default_rng(0).random((200, 5))
    sources, _ = Blend({7 * i: shares(row) for i, row in enumerate(values)}).take(0, 1400)
    assert worst_stretch(sources, np.repeat(values / values.sum(1, keepdims=True), 7, 0)) <= 2


@given(weights=weights, change=st.integers(1, 200), cuts=st.lists(st.integers(1, 299), max_size=4))
def test_a_position_is_the_same_however_it_is_reached(weights, change, cuts):
    later = [0, *weights[1:]]
    blend = Blend({0: shares(weights), change: shares(later)})
    sources, turns = blend.take(0, 300)
    for source in range(len(weights)):
        assert turns[sources == source].tolist() == list(range((sources == source).sum()))
    assert 0 not in sources[change:]
    assert (Blend({0: shares(weights)}).take(0, change)[0] == sources[:change]).all()
    for cut in cuts:
        assert blend.counts(cut) == np.bincount(sources[:cut], minlength=len(weights)).tolist()
        assert np.array_equal(blend.take(cut, 300 - cut), (sources[cut:], turns[cut:]))


@given(sizes=st.lists(st.integers(1, 300), min_size=2, max_size=6), epoch=st.integers(0, 10**6))
def test_by_size_an_epoch_holds_every_sample_of_every_source_once(sizes, epoch):
    draw = Sampler(1, sizes, Blend({0: shares(sizes)})).draw(epoch * sum(sizes), sum(sizes), [])
    assert sorted(draw.sample_ids) == list(range(sum(sizes)))


def test_the_blend_never_changes_between_releases():
    blend = Blend({0: shares([0.6, 0.3, 0.1]), 12: shares([0.123, 0.456, 0.789])})
    assert "".join(map(str, blend.take(0, 24)[0])) == "010010201001202122121221"
    assert blend.counts(10**12) == [89912280708, 333333333333, 576754385959]


def blend_of(sizes, weights=None, batch_sizes=(8,), notes=None, **settings):
    train = [{"path": f"s{i}", "weight": w} for i, w in enumerate(weights or [None] * len(sizes))]
    sources = [Source(name=f"s{i}", size=size) for i, size in enumerate(sizes)]
    return make_blend(
        DataConfig(train=train, **settings), sources, batch_sizes, [] if notes is None else notes
    )


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, [1080, 120]),
        ({"blend": "even"}, [600, 600]),
        ({"temperature": 2}, [900, 300]),
        ({"weights": [0.25, 0.75]}, [300, 900]),
        ({"weights": [None, 3], "blend": "size"}, [900, 300]),
        ({"weights": [{0: 1, "1k": 0}, {0: 0, 600: 1}]}, [800, 400]),
    ],
)
def test_each_strategy_gives_its_shares(settings, counts):
    assert blend_of([900, 100], **settings).counts(1200) == counts


def test_a_strategy_of_ones_own(workspace):
    code = "def smallest_last(sources):\n return [{0: s.size, 100: 1 / s.size} for s in sources]"
    path = workspace.write("mine.py", code + "\ndef short(sources):\n return [1]")
    assert blend_of([4, 1], blend=f"{path}:smallest_last").counts(600) == [80 + 100, 20 + 400]
    with pytest.raises(RecipeError, match=r"returned \[1\]. Return a weight for each source"):
        blend_of([4, 1], blend=f"{path}:short")


def test_with_fixed_shares_every_batch_is_alike():
    weights = [{0: 0.7, 20: 0.2}, 0.2, 0.1]
    sources, _ = blend_of([9] * 3, weights, (8, 16), notes := [], fixed_shares=True).take(0, 80)
    assert "s0 gets 6 of every 8 samples: 75.0% in place of 70.0%" in notes[0]
    counts = [np.bincount(batch).tolist() for batch in sources.reshape(-1, 8)]
    assert counts == [[6, 1, 1]] * 3 + [[3, 3, 2]] * 7


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ([9, 9], {"weights": [1, 0.01], "fixed_shares": True}, "s1 would get none of every 8"),
        ([9, 9], {"weights": [{0: 1, 50: 0}, 0]}, "from 50 samples on, every weight is 0"),
        ([9, None], {}, "the size of the stream s1 is unknown. Give each source a weight"),
        ([9, 9], {"weights": [1, None]}, "s1 has no weight"),
        ([9, 9], {"weights": [1, -1]}, "expected a weight of 0 or more, not -1"),
        ([9, 9], {"weights": [1, {5: 1}]}, "a schedule starts at 0 samples"),
        ([9, 9], {"blend": "temperture"}, "Did you mean temperature"),
    ],
)
def test_a_blend_that_cannot_be_says_what_to_change(sizes, settings, message):
    with pytest.raises(ValueError, match=message):
        blend_of(sizes, **settings)


def test_sources_get_telling_and_distinct_names():
    paths = ["/d/web.jsonl.gz", "/d/code/*.py", "/en/train.csv", "/de/train.csv", "hf:org/books"]
    paths += ["/d/c4-*.jsonl", "/d/wiki.en.jsonl"]
    train = [*paths, {"path": "/x/a b.txt"}, {"path": "/y.txt", "name": "a_b"}]
    names = ["web", "code", "en_train", "de_train", "books", "c4", "wiki.en", "a_b_2", "a_b"]
    assert source_names(DataConfig(train=train).train) == names
