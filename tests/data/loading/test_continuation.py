"""The order of the data across requests, resumes and branches, without a model."""

import functools
import json
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from preference_pairs import lines_of, text_pairs
from support import documents, json_lines, prose

from megatron_bridge import InputError
from megatron_bridge.core.saved_state import StoredFeed
from megatron_bridge.data.loading import run_order
from megatron_bridge.data.loading.feed import Feed, read_rows
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.sampling import blend
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.planning.from_checkpoint.data_changes import branch_notes, refused_at_resume

NUMBERED = [f"<{number}:{'x' * (number % 7)}>" for number in range(90)]


class Reader:
    """A run's data alone. A sample is its source's name and its tokens."""

    def __init__(self, recipe, datasets=None):
        self.recipe, self.corpus = recipe, open_corpus(recipe, datasets)
        self.feed, self.samples, self.skipped = Feed(self.corpus, recipe.seed, Peers()), 0, []

    def take(self, count):
        if not count:
            return []
        draw = self.feed.draw(self.samples, count, self.skipped)
        both = zip(read_rows(self.feed.parts, draw), self.feed.consume(draw), strict=True)
        rows = [stored or streamed for stored, streamed in both]
        if self.corpus.masking:
            rows = self.corpus.masking.apply(draw, rows)
        self.samples += count
        names = [self.feed.parts[source].name for source in draw.sources]
        return [
            (name, (*row.tokens.tolist(), row.labels[-1].item()))
            for name, row in zip(names, rows, strict=True)
        ]

    def save(self):
        state = self.feed.state_dict(self.samples, self.skipped).model_dump(mode="json")
        return SimpleNamespace(
            feed=StoredFeed.model_validate(json.loads(json.dumps(state))),
            data=self.corpus.fingerprints,
            recipe=self.recipe.to_dict(),
            tokenizer=self.corpus.tokenizer.fingerprint,
            progress=SimpleNamespace(step=self.samples, samples=self.samples),
            rollbacks=[SimpleNamespace(skipped=each) for each in self.skipped],
        )

    def steer(self, skip=0, weights=None):
        self.feed.steer(self.samples, self.skipped, skip, weights)

    def refusals(self, saved):
        return list(refused_at_resume(self.recipe, self.corpus, saved))

    def resume(self, saved):
        assert self.refusals(saved) == []
        self.feed.load_state_dict(saved)
        self.samples, self.skipped = saved.progress.samples, [r.skipped for r in saved.rollbacks]
        return self

    def branch(self, saved):
        self.notes = branch_notes(self.recipe, self.corpus, saved)
        self.feed.branch(saved)
        self.samples = saved.progress.samples
        return self


@pytest.fixture(scope="module")
def paths(shared_workspace):
    write = shared_workspace.write
    paths = {name: write(f"{name}.txt", name * 7 + prose(16 * 23)) for name in "abcd"}
    for number in range(3):
        write(f"s/{number}.jsonl", json_lines(NUMBERED[number::3]))
        write(f"p/{number}.jsonl", lines_of(text_pairs(12, number)))
    paths |= {name: shared_workspace.folder / name for name in "sp"}
    return paths | {"docs": write("docs.jsonl", json_lines(documents(30)))}


@pytest.fixture(scope="module")
def reader(shared_workspace, paths):
    """Of these sources and weights. `s` and `p` are streams."""
    made = []

    def make(weights, length=16, seed=1234, **data):
        train = [
            {"path": paths[name], "name": name, "weight": weight, "streaming": name in ("s", "p")}
            for name, weight in weights.items()
        ]
        data = {"train": train, "shuffle_buffer": 11, "readers": 2} | data
        changes = {"data": data, "model.seq_length": length, "seed": seed}
        made.append(Reader(shared_workspace.recipe(changes)))
        return made[-1]

    yield make
    for each in made:
        each.feed.close()


def of(name, rows):
    return [row for row in rows if row[0] == name]


def numbers_in(rows):
    """Of the documents of `s` that are there to their end."""
    pieces = (piece for _, text in rows for piece in bytes(t % 256 for t in text).split(b"<")[1:])
    return [int(piece.split(b":")[0]) for piece in pieces if b">" in piece]


weights = st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2]), min_size=3, max_size=3).filter(any)
stages = st.lists(st.tuples(st.integers(1, 30), weights, st.integers(0, 20)), max_size=4)


@settings(max_examples=8)
@given(stages=stages, breaks=st.lists(st.sampled_from(["", "resume", "branch"]), min_size=4))
def test_requests_give_the_order_of_a_schedule_across_resumes_and_branches(reader, stages, breaks):
    first = {"a": 1, "s": 1, "b": 0.5}
    run, rows, kept, position = reader(first), [], [], 0
    schedules, in_force = [{0: weight} for weight in first.values()], [1, 1, 0.5]
    for (count, shares, skip), how in zip(stages, breaks, strict=False):
        rows += run.take(count)
        kept += range(position, position + count)
        position += count + skip
        run.steer(skip, shares)
        if [x / sum(shares) for x in shares] != pytest.approx(
            [x / sum(in_force) for x in in_force]
        ):
            in_force = shares
            for schedule, share in zip(schedules, shares, strict=True):
                schedule[position] = share
        if how:
            run = getattr(reader(first), how)(run.save())
    rows += run.take(40)
    expected = reader(dict(zip(first, schedules, strict=True))).take(position + 40)
    assert rows == [expected[at] for at in [*kept, *range(position, position + 40)]]


@settings(max_examples=8)
@given(
    runs=st.lists(
        st.tuples(st.permutations("abcs"), st.integers(1, 4), st.integers(1, 40)),
        min_size=2,
        max_size=4,
    )
)
def test_in_a_chain_of_branches_each_source_goes_on_as_if_it_were_alone(reader, runs):
    saved, ahead = None, {}
    for names, count, samples in runs:
        shares = {name: 1 + index for index, name in enumerate(names[:count])}
        run = reader(shares).branch(saved) if saved else reader(shares)
        assert not any(each.samples for each in run.feed.sources() if each.name not in ahead)
        start = run.save()
        rows = run.take(samples // 2)
        run = reader(shares).resume(run.save())
        rows += run.take(samples - samples // 2)
        for name, share in shares.items():
            assert len(of(name, rows)) == pytest.approx(
                samples * share / sum(shares.values()), abs=3
            )
            ahead[name] = ahead.get(name) or reader({name: 1}).branch(start).take(160)
            taken = len(of(name, rows))
            assert of(name, rows) == ahead[name][:taken]
            del ahead[name][:taken]
        saved, ahead = run.save(), {name: ahead[name] for name in shares}


def test_a_branch_with_new_weights_and_a_new_source_equals_a_schedule(reader):
    trunk = reader({"a": 0.7, "s": 0.3})
    rows = trunk.take(13)
    branch = reader({"a": 0, "s": 1, "b": 0.2}).branch(trunk.save())
    unbroken = reader({"a": {0: 0.7, 13: 0}, "s": {0: 0.3, 13: 1}, "b": {0: 0, 13: 0.2}})
    assert rows + branch.take(60) == unbroken.take(73)
    assert branch.notes == [
        "source a: goes on after 9 samples",
        "source s: goes on after 4 samples",
        "source b: new, begins at its start",
        "blend: the recipe's new weights hold from here on",
    ]


def test_a_branch_keeps_the_trunks_skips_and_requests_until_its_weights_change(reader):
    trunk = reader({"a": 1, "b": 1})
    trunk.skipped = [(3, 8), (30, 41)]
    trunk.take(10)
    trunk.steer(5, [1, 9])
    saved = trunk.save()
    same = reader({"a": 1, "b": 1}, seed=1).branch(saved)
    again = reader({"a": 1, "b": 1}, seed=1).branch(same.save())
    assert same.take(40) == again.take(40) == trunk.take(40)
    assert same.notes[-1] == "blend: the weights that a hook asked for stay in force"
    other = reader({"a": 1, "c": 1}).branch(saved)
    assert Counter(name for name, _ in other.take(10)) == {"a": 5, "c": 5}
    assert other.notes[-2:] == [
        "source b: dropped",
        "blend: the recipe's new weights replace those that a hook asked for",
    ]


def test_a_requested_blend_holds_until_the_schedule_changes(reader):
    run = reader({"a": 1, "b": 1})
    run.steer(weights=[1, 0])
    run.take(6)
    (refusal,) = reader({"a": 1, "b": 2}).refusals(run.save())
    assert "a hook's blend is in force" in refusal
    for start in 6, 9:
        later = reader({"a": {0: 1, start: 0}, "b": 1}).resume(run.save())
        assert "".join(name for name, _ in later.take(5)) == ("a" * (start - 6) + "bbbbb")[:5]


def test_a_resume_takes_sources_that_have_supplied_nothing(reader):
    run = reader({"a": 1, "s": 2, "c": 0})
    rows, late = run.take(20), {0: 0, 25: 1}
    final = {"a": 1, "s": 2, "d": late}
    assert rows + reader(final).resume(run.save()).take(40) == reader(final).take(60)
    in_front = reader({"d": late, "a": 1, "s": 2}).resume(run.save())
    resumed = in_front.take(10)
    resumed += reader({"d": late, "a": 1, "s": 2}).resume(in_front.save()).take(30)
    ahead = run.take(40)
    for name in "as":
        assert of(name, resumed) == of(name, ahead)[: len(of(name, resumed))]
    assert len(set(of("d", resumed))) == 9


def test_a_source_keeps_its_mlm_masks_when_it_moves_in_the_list(workspace):
    files = {name: workspace.write(f"{name}.fasta", f">1\n{name * 14}\n") for name in "ACD"}

    def reader(weights):
        train = [{"path": files[name], "weight": weight} for name, weight in weights.items()]
        model = {"family": "esm2", "num_query_groups": 4}
        return Reader(workspace.recipe({"model": model, "data.train": train}))

    run = reader({"A": 1, "C": 1})
    run.take(4)
    moved = reader({"D": 0, "A": 1, "C": 1}).resume(run.save()).take(12)
    assert moved == run.take(12)
    assert len(set(moved)) > 6


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"a": 1}, "b.txt (tokens 0 to 376 of"),
        ({"a": 1, "b": 1, "c": 1}, "have given [6, 6, 0] samples, and under this blend"),
        ({"b": 1, "a": 1}, "in another order. List them as before: a, b."),
    ],
)
def test_a_resume_refuses_what_would_change_the_past(reader, paths, sources, message):
    run = reader({"a": 1, "b": 1})
    run.take(12)
    (refusal,) = reader(sources).refusals(run.save())
    assert message in refusal
    assert reader({"a": 1, "b": 1}, valid=paths["c"]).refusals(run.save()) == []


def test_python_datasets_of_one_length_are_told_apart_by_name(workspace):
    def reader(*names):
        train = [{"path": f"python:{name}", "weight": 1} for name in names]
        datasets = {name: [[ord(name), index, 0] for index in range(9)] for name in names}
        return Reader(workspace.recipe({"data.train": train}), datasets)

    trunk = reader("x", "y")
    trunk.take(6)
    branch = reader("z", "x").branch(trunk.save())
    assert [each.samples for each in branch.feed.sources()] == [0, 3]
    assert of("x", branch.take(12)) == of("x", trunk.take(12))


def test_a_branch_needs_the_trunks_tokenizer(reader):
    saved = reader({"a": 1}).save()
    saved.tokenizer = "another"
    with pytest.raises(InputError, match=r"Set data\.tokenizer to bytes"):
        reader({"a": 1}).branch(saved)


def test_with_another_length_windows_go_on_at_the_same_share_of_an_epoch(reader):
    trunk = reader({"a": 1})
    trunk.take(23)
    at_the_edge = reader({"a": 1}, length=32).branch(trunk.save())
    assert len(set(at_the_edge.take(11))) == 11
    assert at_the_edge.notes == [
        "source a: goes on after 1 epochs, which were 23 samples and are now 11"
    ]
    trunk.take(10)
    branch = reader({"a": 1}, length=8).branch(trunk.save())
    assert branch.feed.sources()[0].epochs == 33 / 23
    assert "the rest of this epoch repeats some data" in branch.notes[0]
    assert reader({"a": 1}, length=8).resume(branch.save()).take(30) == branch.take(30)


def test_with_another_length_single_documents_go_on_exactly(reader):
    rules = {"whole_documents": True, "too_long": "truncate"}
    trunk = reader({"docs": 1}, **rules)
    trunk.take(12)
    branch = reader({"docs": 1}, length=64, **rules).branch(trunk.save())
    longer = branch.take(30)
    assert [tokens[:17] for _, tokens in longer] == [tokens for _, tokens in trunk.take(30)]
    assert max(len(tokens) for _, tokens in longer) > 17
    assert "the same document in each" in branch.notes[0]


@settings(max_examples=10)
@given(
    cuts=st.lists(
        st.tuples(st.sampled_from([12, 16, 24]), st.booleans(), st.integers(0, 9)),
        min_size=2,
        max_size=4,
    )
)
def test_with_another_cut_a_streams_pass_has_each_document_once(reader, cuts):
    saved, seen = None, []
    for length, packing, samples in cuts:
        make = functools.partial(reader, {"s": 1}, length, packing=packing, whole_documents=True)
        run = make().branch(saved) if saved else make()
        seen += numbers_in(run.take(1))
        run = make().resume(run.save())
        seen += numbers_in(run.take(samples))
        saved = run.save()
    seen += numbers_in(run.take(90))
    assert sorted(seen[:90]) == list(range(90))


def test_with_another_length_a_stream_repeats_only_documents_that_it_had_begun(reader):
    """The windows of 16 tokens cut documents apart, and each of the branch's holds a block."""
    trunk = reader({"s": 1}, readers=1, shuffle_buffer=1000)
    before = numbers_in(trunk.take(40))
    (row,) = reader({"s": 1}, 1000, readers=1, shuffle_buffer=1000).branch(trunk.save()).take(1)
    left = numbers_in([row])
    unread = numbers_in(trunk.take(sum(len(text) + 1 for text in NUMBERED) // 16 - 40))
    assert set(unread) <= set(left)
    assert len(left) == len(set(left)) < 90 - len(before) / 2


def test_with_another_length_a_stream_of_pairs_has_each_pair_once(reader):
    trunk = reader({"p": 1}, pairs=True)
    rows = trunk.take(9)
    rows += reader({"p": 1}, length=32, pairs=True).branch(trunk.save()).take(27)
    assert sorted(rows) == sorted(reader({"p": 1}, pairs=True).take(36))


def test_a_stream_with_other_readers_begins_again_and_says_so(reader):
    trunk = reader({"s": 1})
    trunk.take(9)
    branch = reader({"s": 1}, readers=3).branch(trunk.save())
    assert branch.take(9) == reader({"s": 1}, readers=3).take(9)
    assert branch.notes[0].startswith("source s: begins at its start, since other readers")


def test_a_seek_and_a_checkpoint_do_not_grow_with_the_requests(reader, monkeypatch):
    monkeypatch.setattr(run_order, "_HISTORY_CHARACTERS", 3000)
    run, rows = reader({"a": 1, "b": 1}), []
    for step in range(100):
        run.steer(weights=[1, 0.04 + step % 2 / 50])
        rows += run.take(2)
    assert len(of("b", rows)) == pytest.approx(200 * 0.05 / 1.05, abs=1.5)  # though 0.1 a step
    saved, stages, real = run.save(), [], blend._Stage
    assert len(saved.feed.model_dump_json()) < 5000
    resumed = reader({"a": 1, "b": 1})
    monkeypatch.setattr(blend, "_Stage", lambda *given: stages.append(given) or real(*given))
    assert resumed.resume(saved).take(20) == run.take(20)
    assert len(stages) <= 3
    assert resumed.feed.go_back(190, {})
    resumed.samples = 190
    assert resumed.take(2) == rows[190:192]
    assert not resumed.feed.go_back(10, {})
