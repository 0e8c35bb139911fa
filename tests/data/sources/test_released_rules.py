"""A run of the first release keeps its samples, although today's rules read its records better."""

import json
import re
import shutil
import zlib
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import fit

from megatron_bridge import Recipe, evaluate_checkpoint
from megatron_bridge.data.cache import folders
from megatron_bridge.data.records.released.encoding import ReleasedEncoder
from megatron_bridge.data.records.released.parsing import ReleasedRecordParser
from megatron_bridge.data.sources import released
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.tokenizers import load_tokenizer
from megatron_bridge.planning.from_checkpoint.record_rules import released_splits
from megatron_bridge.planning.replay import samples_of_step
from megatron_bridge.testing import Interrupt

STORED = Path(__file__).parents[2] / "fixtures/format-1-records"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def checksums(recipe):
    corpus = open_corpus(recipe, released=released_splits(recipe))
    steps = [samples_of_step(recipe, corpus, step) for step in range(1, 7)]
    rows = [[json.dumps([s.tokens, s.labels, s.loss_mask]) for s in step] for step in steps]
    return [[zlib.crc32(row.encode()) for row in step] for step in rows]


def test_a_released_run_keeps_its_samples_through_every_resume(tmp_path, caplog):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    recipe = Recipe.load(STORED / "recipe.yaml", {"run_dir": folder})
    assert checksums(recipe) == EXPECTED["crc32_of_samples"]
    for hooks in ([Interrupt(at=3)], [Interrupt(at=5)], []):
        caplog.clear()
        fit(recipe, hooks)
        assert "Today's rules differ: they would read" in caplog.text
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for name in ("loss", "val/loss"):
        values = [line[name] for line in lines if name in line]
        assert values == pytest.approx(EXPECTED[name], rel=1e-5)
    assert checksums(recipe) == EXPECTED["crc32_of_samples"]
    fresh = Recipe.load(STORED / "recipe.yaml", {"run_dir": tmp_path / "new"})
    assert checksums(fresh) != EXPECTED["crc32_of_samples"]


def test_an_evaluation_keeps_the_rules_only_for_the_runs_own_sources(tmp_path):
    copy = shutil.copytree(STORED / "run/checkpoints/step_00000002", tmp_path / "copied out")
    stored = json.loads((copy / "manifest.json").read_text())
    del stored["crc32"]
    stored["recipe"]["data"]["valid"] = str(STORED / "chats.jsonl")  # as if it had not moved
    crc32 = zlib.crc32(json.dumps(stored, sort_keys=True).encode())
    (copy / "manifest.json").write_text(json.dumps(stored | {"crc32": crc32}))
    own = evaluate_checkpoint(copy)
    assert own["val/loss"] == pytest.approx(EXPECTED["val/loss"][0], rel=1e-5)
    # The first release could not read this file without options.
    assert evaluate_checkpoint(copy, {"data.valid": STORED / "alpaca.jsonl"})["val/loss"] > 0


def test_the_released_cache_entries_keep_their_names():
    encoder = ReleasedEncoder(
        load_tokenizer("bytes"), None, ReleasedRecordParser("text", None, None, 257)
    )
    assert encoder.fingerprint == EXPECTED["encoder"]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("last", "said"),
    [
        ({"prompt": "a", "completion": "b"}, None),
        ({"prompt": "a", "completion": "b", "system": "c"}, "read .*, line 201 differently"),
        ({"prompt": "a" * 20, "completion": "b"}, "drop the rows of .* with nothing to train"),
        ({"prompt": [{"role": "usr", "content": "a"}], "completion": "b"}, "refuse .*line 201"),
    ],
)
def test_a_difference_is_named_and_only_a_difference(workspace, last, said, streaming):
    rows = [{"prompt": "a", "completion": "b"}] * 200 + [last]
    path = workspace.write("pairs.jsonl", "\n".join(map(json.dumps, rows)))
    recipe = workspace.recipe({"data.train": {"path": path, "streaming": streaming}})
    notes = [n for n in open_corpus(recipe, released=["train"]).notes if "record rules" in n]
    assert len(notes) == (said is not None)
    assert said is None or re.search(f"they would {said}", notes[0])


@pytest.mark.parametrize("read_only", [False, True])
def test_a_new_run_uses_released_tokens_unless_they_differ(workspace, monkeypatch, read_only):
    rows = [{"text": "some words", "weight": 2}, {"input_ids": [1, 2, 3]}] * 50
    masked = {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}

    def prepared(name, rows):
        path = workspace.write(name, "\n".join(map(json.dumps, rows)))
        recipe = workspace.recipe({"data.train": path, "data.packing": True})
        return recipe, open_corpus(recipe, released=["train"]).splits["train"][0].store

    recipe, old = prepared("differs.jsonl", [*rows, masked])
    assert open_corpus(recipe).splits["train"][0].store.has_mask > old.has_mask
    recipe, old = prepared("same.jsonl", rows)
    if read_only:  # permissions do not bind root
        monkeypatch.setattr(folders, "scratch_folder", Mock(side_effect=PermissionError))
    for _ in ("compared", "known"):
        corpus = open_corpus(recipe)
        assert corpus.splits["train"][0].store.version == old.version
        assert corpus.notes[0].endswith("line 1 and 49 more: the field 'weight' is not used.")


def test_a_large_source_is_compared_in_part_and_says_so(workspace, monkeypatch):
    monkeypatch.setattr(released, "_CHARACTERS_COMPARED", 100)
    path = workspace.write("texts.jsonl", '{"text": "some words"}\n' * 200)
    (note,) = open_corpus(workspace.recipe({"data.train": path}), released=["train"]).notes
    assert "not all was compared" in note
