"""The order of the data under any ranks, batch sizes and stops. Threads stand in for the ranks."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import END, documents, json_lines

from megatron_bridge import InputError
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import Feed
from megatron_bridge.data.loading.loader import Loader
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.order import position_of
from megatron_bridge.data.sources.corpus import open_corpus

SHARDS = [documents(count, seed=count) for count in (23, 1, 9, 14, 6)]


class Counting:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return [index, *range(index + 2)]


@pytest.fixture(scope="module")
def blends(shared_workspace):
    """By `packing` and `whole_documents`: the corpus, and its first rows on one rank."""
    write = shared_workspace.write
    for number, shard in enumerate(SHARDS):
        write(f"stream/{number}.jsonl", json_lines(shard))
    np.save(shared_workspace.folder / "ids.npy", np.arange(700) % 257)
    train = [
        {"path": shared_workspace.folder / "stream", "streaming": True, "weight": {0: 3, 70: 1}},
        {"path": write("more.jsonl", json_lines(documents(12))), "streaming": True, "weight": 0.4},
        {"path": write("docs.jsonl", json_lines(documents(20, seed=5))), "weight": 1},
        {"path": shared_workspace.folder / "ids.npy", "weight": {0: 0, 31: 0.7}},
        {"path": "python:own", "weight": 0.3},
    ]
    made = {}
    for packing, whole in np.ndindex(2, 2):
        data = {"train": train, "packing": bool(packing), "whole_documents": bool(whole)}
        recipe = shared_workspace.recipe({"data": data | {"shuffle_buffer": 4, "readers": 3}})
        corpus = open_corpus(recipe, {"own": Counting()})
        made[packing, whole] = corpus, job(corpus, packing, batch=600, steps=1, prefetch=0)[0]
    return made


def job(corpus, packing, *, batch, steps, dp=1, copies=1, micro=1, prefetch=4, start=None, skip=()):
    """The rows that a job trains on, in order, and the state that it would save."""
    samples, position, streams = start or (0, 0, {})
    barrier, box = threading.Barrier(dp * copies, timeout=60), {}

    def rank_job(rank):
        def broadcast(value, owner):
            box[rank] = value
            barrier.wait()
            value = box[owner]
            barrier.wait()
            return value

        feed = Feed(corpus, 7, Peers(rank, dp * copies, broadcast))
        feed.go_to(position, streams)
        loader = Loader(
            feed,
            Collator(micro, 16, packing, torch.device("cpu")),
            SimpleNamespace(dp_rank=rank % dp, dp_size=dp),
            batch_size=lambda _: batch,
            fewest_microbatches=1,
            prefetch=prefetch,
        )
        seen = []
        with closing(feed), closing(loader):
            for step in range(steps):
                ids = loader.draw(samples + step * batch, 10**6, list(skip)).sample_ids.tolist()
                seen.append((ids, [row for each in loader.load() for row in rows_of(each)]))
            return seen, json.dumps(feed.state_dict(0).streams)

    with ThreadPoolExecutor(dp * copies) as pool:
        results = list(pool.map(rank_job, range(dp * copies)))
    assert results == results[:dp] * copies
    assert len({state for _, state in results}) == 1
    rows = []
    for by_rank in zip(*(seen for seen, _ in results[:dp]), strict=True):
        step_rows = [row for _, own in by_rank for row in own]
        assert all(ids == [row["sample_ids"] for row in step_rows] for ids, _ in by_rank)
        rows += step_rows
    end = samples + steps * batch
    return rows, (
        end,
        position_of(end, skip),
        {int(k): v for k, v in json.loads(results[0][1]).items()},
    )


def rows_of(batch):
    fields = {name: values.tolist() for name, values in batch.items()}
    for row in (
        dict(zip(fields, each, strict=True)) for each in zip(*fields.values(), strict=True)
    ):
        if row["sample_ids"] >= 0:
            yield row | {"document_lengths": [n for n in row.get("document_lengths", ()) if n]}
        else:
            assert not any(row["loss_mask"])


jobs = st.fixed_dictionaries(
    {
        "batch": st.integers(1, 24),
        "steps": st.integers(1, 5),
        "dp": st.integers(1, 5),
        "copies": st.integers(1, 2),
        "micro": st.integers(1, 3),
        "prefetch": st.sampled_from([0, 1, 8]),
    }
)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    packing=st.booleans(),
    whole=st.booleans(),
    jobs=st.lists(jobs, min_size=1, max_size=4),
    skipped=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 50)), max_size=2),
)
def test_any_ranks_batches_and_stops_give_the_unbroken_runs_samples(
    blends, packing, whole, jobs, skipped
):
    corpus, unbroken = blends[packing, whole]
    skip, rows, state = [(start, start + length) for start, length in skipped], [], None
    for each in jobs:
        more, state = job(corpus, packing, start=state, skip=skip, **each)
        rows += more
    kept = [row for at, row in enumerate(unbroken) if not any(a <= at < b for a, b in skip)]
    assert rows == kept[: len(rows)]


@pytest.mark.parametrize("whole", [False, True])
def test_each_pass_over_a_stream_trains_on_every_token_once_in_a_new_order(blends, whole):
    rows = [row for row in blends[True, whole][1] if row["source_ids"] == 0]
    trained = [
        (token, label)
        for row in rows
        for token, label, mask in zip(row["tokens"], row["labels"], row["loss_mask"], strict=True)
        if mask
    ]
    texts = [[*text.encode(), END] for shard in SHARDS for text in shard]
    pairs = [pair for ids in texts for pair in zip(ids, ids[1:], strict=False)]  # noqa: RUF007
    first, second = trained[: len(pairs)], trained[len(pairs) : 2 * len(pairs)]
    assert sorted(first) == sorted(second) == sorted(pairs)
    assert pairs != first != second


def test_a_streams_order_never_changes_between_releases(blends):
    rows = [row for row in blends[True, True][1] if row["source_ids"] == 0]
    assert [row["tokens"][0] for row in rows[:6] + rows[150:153]] == [
        113,
        74,
        83,
        80,
        65,
        80,
        107,
        73,
        77,
    ]


def test_a_fault_that_one_reader_meets_is_raised_on_every_rank(workspace):
    workspace.write("stream/0.jsonl", json_lines(documents(30)))
    workspace.write("stream/1.jsonl", json_lines(documents(3)) + "{broken")
    train = {"path": workspace.folder / "stream", "streaming": True}
    corpus = open_corpus(workspace.recipe({"data.train": train}))
    with pytest.raises(InputError, match=r"1.jsonl, line 4: broken JSON"):
        job(corpus, False, batch=4, steps=1, dp=3)


def test_reads_of_several_steps_are_fused(workspace, monkeypatch):
    corpus, sizes = open_corpus(workspace.recipe()), []
    samples = corpus.splits["train"][0].content
    read = samples.read
    monkeypatch.setattr(samples, "read", lambda *a: sizes.append(len(a[0])) or read(*a))
    job(corpus, False, batch=3, steps=30, prefetch=8)
    assert sizes[:6] == [3, 6, 12, 24, 24, 24]


@pytest.mark.gpu
def test_microbatches_for_cuda_are_pinned(blends):
    corpus, collator = blends[True, True][0], Collator(2, 16, True, torch.device("cuda", 0))
    (batch,) = collator.collate(Feed(corpus, 7, Peers()).draw(0, 2, []), [None, None])
    assert all(tensor.is_pinned() for tensor in batch.values())
    collator.to_device([batch])
    assert [name for name, tensor in batch.items() if not tensor.is_cuda] == ["document_lengths"]
