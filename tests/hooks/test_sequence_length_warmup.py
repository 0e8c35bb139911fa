"""The sequence length warm-up, against runs on rows that really are shorter."""

import json

import pytest
from support import (
    Probe,
    assert_resumes_exactly,
    assert_same_metrics,
    documents,
    json_lines,
    read_metrics,
)

from megatron_bridge import Recipe, RecipeError, Trainer
from megatron_bridge.hooks import SequenceLengthWarmup

KEY = "hooks.sequence_length_warmup"
WARMUP = {KEY: {"start": 4, "multiple_of": 2, "duration": 4}, "model.num_layers": 2}


class Batches(Probe):
    def on_batch_ready(self, event):
        self._seen.append((event.training, event.batch.clone()))


def losses_on(workspace, rows, seq_length, batch, changes):
    """Of three steps, each on all of `rows`."""
    train = {"train_iters": 3, "global_batch_size": batch, "micro_batch_size": batch}
    settings = {"model.seq_length": seq_length, "train": train, "model.num_layers": 2}
    recipe = workspace.recipe(settings, changes, {"data.train": "python:rows"})
    result = Trainer(recipe, datasets={"rows": rows}).fit()
    return [line["loss"] for line in read_metrics(result.directory)]


@pytest.mark.parametrize("truncate", [False, True])
def test_it_trains_as_on_shorter_rows(workspace, truncate):
    rows = [[(7 * row + place**2) % 256 for place in range(17)] for row in range(2)]
    short = [row[at : at + 5] for row in rows for at in range(0, 4 if truncate else 16, 4)]
    warmup = {KEY: {"start": 4, "duration": 1000, "truncate": truncate}}
    expected = losses_on(workspace, short, 4, len(short), {})
    assert losses_on(workspace, rows, 16, 2, warmup) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("duration", "delay"), [(3, 1), ("24 samples", 8), ("384 tokens", 128)])
def test_the_schedule_in_each_unit(workspace, duration, delay):
    changes = {f"{KEY}.duration": duration, f"{KEY}.delay": delay, "train.train_iters": 6}
    assert workspace.fit(WARMUP, changes)[0].column("seq_length") == [4, 4, 8, 12, 16, 16]


def test_packed_documents_stay_apart_and_evaluations_stay_whole(workspace):
    data = {"train": workspace.write("a.jsonl", json_lines(documents(200))), "packing": True}
    changes = {"data": data | {"split": [9, 1]}, "train.train_iters": 1, f"{KEY}.start": 6}
    before, after = Batches(before="sequence_length_warmup"), Batches()
    workspace.fit(WARMUP, changes, hooks=[before, after])
    assert {training for training, _ in after.seen} == {True, False}
    for (training, was), (_, now) in zip(before.seen, after.seen, strict=True):
        for row, lengths in enumerate(now.document_lengths):
            edges = {*was.document_lengths[row].cumsum(0).tolist(), *((6, 12) if training else ())}
            assert {*lengths.cumsum(0).tolist()} == edges
            assert now.position_ids[row].tolist() == [at for n in lengths for at in range(n)]


@pytest.mark.slow
def test_it_resumes_exactly_and_is_the_same_in_another_layout(workspace):
    unbroken = assert_resumes_exactly(workspace, WARMUP, (1, {}))
    layout = 2, {"parallel.cp": 2}
    assert_same_metrics(workspace.fit(WARMUP, {"train.train_iters": 6}, layout=layout)[0], unbroken)


def test_a_module_of_transformers_is_only_truncated(workspace):
    config = {"model_type": "gpt_neox", "vocab_size": 300, "max_position_embeddings": 16}
    folder = workspace.write("neox/config.json", json.dumps(config)).parent
    model = {"pretrained": str(folder), "seq_length": 16}
    recipe = Recipe.from_dict(workspace.recipe().to_dict() | {"model": model})
    (problem,) = SequenceLengthWarmup(duration=4).recipe_problems(recipe)
    assert "Set truncate to true" in problem
    assert not list(SequenceLengthWarmup(duration=4, truncate=True).recipe_problems(recipe))


def test_what_it_cannot_do(workspace, notices):
    with pytest.raises(RecipeError, match="in steps, samples or tokens, not in seconds"):
        workspace.fit(WARMUP, {f"{KEY}.duration": "1 h"})
    with pytest.raises(RecipeError, match="a preference pair must stay whole"):
        workspace.fit(WARMUP, {"data.train": "builtin:preferences", "loss.terms": {"dpo": {}}})
    workspace.fit(WARMUP, {f"{KEY}.start": 16, "train.train_iters": 1})
    assert "does nothing. Set its start below 16" in notices.text
