"""Damage in the token cache is never read as data."""

import json
import os
import random
import shutil

import numpy as np
import pytest
from support import Probe, command, documents, flip_a_byte, in_one_launch, json_lines

from megatron_bridge import InputError
from megatron_bridge.data import files, formats
from megatron_bridge.data.cache import entries
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.errors import RestartableError

FILES = ["tokens.bin", "starts.bin", "trained.bin", "lines.bin", "files.jsonl", "pieces.bin"]
FILES += ["ends.bin", "checksums.bin", "index.json"]


def zero(path, _):
    with path.open("r+b") as file:
        file.write(bytes(min(4096, path.stat().st_size)))


DAMAGES = {
    "zeroed": zero,
    "flipped": lambda path, _: flip_a_byte(path),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "deleted": lambda path, _: path.unlink(),
    "swapped": lambda path, other: shutil.copyfile(other, path),
}


class Prepared:
    """A packed source in a cache of its own. Other seeds give files of the same sizes."""

    def __init__(self, workspace, seed=0, chat=True, datasets=None):
        texts = documents(60)
        random.Random(seed).shuffle(texts)
        pair = json.dumps({"prompt": "a" * (1 + seed), "completion": "b" * (9 - seed)}) + "\n"
        lines = "\n" * seed + json_lines(texts) + pair * chat
        self.source = workspace.write(f"{seed}.jsonl", lines)
        self.cache = workspace.folder / f"cache{seed}"
        train = "python:texts" if datasets else self.source
        data = {"train": train, "cache_dir": self.cache, "packing": True, "too_long": "divide"}
        self.recipe, self._datasets = workspace.recipe({"data": data}), datasets
        self.expected = everything(self.open())
        self.written = self.contents()

    def open(self):
        return open_corpus(self.recipe, self._datasets, workers=1)

    def file(self, name):
        """The index and the checksums are those of the tokens."""
        beside = "ends.bin" if name in ("pieces.bin", "ends.bin") else "tokens.bin"
        return next(self.cache.glob(f"*/{beside}")).with_name(name)

    def contents(self):
        return {path: path.read_bytes() for path in self.cache.glob("*/*")}

    def make_released(self):
        """As the first release wrote it."""
        for path in self.cache.glob("*/index.json"):
            index = json.loads(path.read_text())
            added = ("key", "seed", "crcs", "hash")
            path.write_text(json.dumps({k: v for k, v in index.items() if k not in added}))
            path.with_name("checksums.bin").unlink()


def everything(corpus):
    samples = corpus.splits["train"][0].content
    indices = np.arange(len(samples))
    rows = [[np.asarray(f).tolist() for f in row[:4]] for row in samples.read(indices, indices)]
    return rows, list(map(samples.origins, indices)), corpus.fingerprints, corpus.cache_digest


@pytest.fixture(scope="module")
def prepared(shared_workspace):
    return Prepared(shared_workspace), Prepared(shared_workspace, seed=1)


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_changes_no_sample_and_is_repaired(prepared, damage):
    ours, other = prepared
    for name in FILES:
        for when in ("before the start", "after a read", "for a check"):
            corpus = ours.open()
            if when == "after a read":
                everything(corpus)
            DAMAGES[damage](ours.file(name), other.file(name))
            if when == "for a check":
                ours.open().check()
            else:
                corpus = ours.open() if when == "before the start" else corpus
                assert everything(corpus) == ours.expected, (name, when)
                if when != "before the start":  # what is open or in memory is not read again
                    everything(ours.open())
            assert ours.contents() == ours.written, (name, when)


def test_another_entrys_whole_folder_or_no_folder_at_all_is_rebuilt(prepared):
    ours, other = prepared
    corpus, place = ours.open(), ours.file("tokens.bin").parent
    for read in (lambda: corpus, ours.open):
        shutil.copytree(other.file("tokens.bin").parent, place, dirs_exist_ok=True)
        assert everything(read()) == ours.expected
    corpus = ours.open()
    shutil.rmtree(ours.cache)
    assert everything(corpus) == ours.expected
    shutil.rmtree(place)
    place.write_text("a file")
    assert everything(ours.open()) == ours.expected


def test_a_start_reads_no_tokens_and_a_sample_only_its_blocks(workspace, monkeypatch):
    path = workspace.write("a.jsonl", json_lines(["x" * 999] * 500))
    recipe = workspace.recipe({"data": {"train": path, "packing": True}})
    open_corpus(recipe)
    sizes, read = [], files.OpenFile.read

    def counted(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(files.OpenFile, "read", counted)
    corpus = open_corpus(recipe)
    assert corpus.cache_digest
    assert sum(sizes) < 2000
    corpus.splits["train"][0].content.read(np.array([777]), np.array([0]))
    assert 4096 < sum(sizes) < 6 * 4096


def test_a_large_entry_stops_the_run_and_is_rebuilt_by_the_next_start(prepared, monkeypatch):
    monkeypatch.setattr(entries, "_SMALL_BYTES", 10)
    ours, _ = prepared
    corpus = ours.open()
    flip_a_byte(ours.file("tokens.bin"))
    with pytest.raises(InputError, match=r"damaged at .*tokens.bin. Nothing was .* Start again"):
        everything(corpus)
    assert everything(ours.open()) == ours.expected
    flip_a_byte(ours.file("starts.bin"))
    ours.open().check()
    assert ours.contents() == ours.written


def test_a_users_dataset_is_not_run_beside_training(workspace):
    ours = Prepared(workspace, datasets={"texts": documents(200)})
    flip_a_byte(ours.file("tokens.bin"))
    corpus = ours.open()
    assert everything(corpus) == ours.expected
    flip_a_byte(ours.file("tokens.bin"))
    with pytest.raises(RestartableError, match="Start again, which rebuilds that entry"):
        everything(corpus)


@pytest.mark.parametrize("change", ["deleted or moved", "changed"])
def test_damage_whose_source_is_gone_says_so(workspace, change):
    ours = Prepared(workspace)
    corpus = ours.open()
    flip_a_byte(ours.file("tokens.bin"))
    ours.source.write_text(json_lines(["other"])) if change == "changed" else ours.source.unlink()
    with pytest.raises(
        InputError, match=f"tokens.bin, and cannot be rebuilt: .*0.jsonl was {change}"
    ):
        everything(corpus)


def test_a_rebuild_that_gives_other_tokens_is_not_trained_on(workspace):
    texts = documents(200)
    ours = Prepared(workspace, datasets={"texts": texts})
    corpus = ours.open()
    texts.reverse()
    flip_a_byte(ours.file("tokens.bin"))
    with pytest.raises(InputError, match="its source did not give the same as before"):
        corpus.check()


def test_a_released_cache_gains_checksums_without_being_tokenised(workspace, monkeypatch):
    ours = Prepared(workspace)
    ours.make_released()
    monkeypatch.setattr(formats, "read_records", lambda *_: pytest.fail("tokenised again"))
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        released = ours.contents()
        assert everything(ours.open()) == ours.expected
        assert ours.contents() == released
    assert everything(ours.open()) == ours.expected
    assert ours.contents() == ours.written


def test_released_ids_of_which_some_lack_their_end_are_not_taken_for_damage(workspace, notices):
    rows = [[5] * 20 + [256], [6] * 30, [7] * 9 + [256]]
    ours = Prepared(workspace)
    ours.source.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    expected = everything(ours.open())
    ours.make_released()
    assert everything(ours.open()) == expected
    assert "damaged" not in notices.text


def test_a_large_released_cache_that_is_read_only_opens_with_a_warning(
    workspace, monkeypatch, notices
):
    ours = Prepared(workspace)
    ours.make_released()
    monkeypatch.setattr(entries, "_SMALL_BYTES", 10)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert everything(ours.open()) == ours.expected
    assert "has no checksums, and they cannot be written" in notices.text


@pytest.mark.parametrize("chat", [False, True])
def test_damage_from_before_the_checksums_is_found_too(workspace, chat):
    ours = Prepared(workspace, chat=chat)
    for name in ["tokens.bin", "starts.bin", "pieces.bin", "ends.bin", "trained.bin"][: 4 + chat]:
        for damage in ("zeroed", "flipped"):
            if (name, damage, chat) != ("starts.bin", "flipped", True):  # nothing vouches for it
                ours.make_released()
                DAMAGES[damage](ours.file(name), None)
                assert everything(ours.open()) == ours.expected, (name, damage)


def test_the_digest_tells_copies_from_other_tokens_and_other_documents(workspace):
    def digest(rows, cache):
        lines = "".join(json.dumps({"input_ids": row}) + "\n" for row in rows)
        data = {"train": workspace.write("a.jsonl", lines), "cache_dir": workspace.folder / cache}
        return open_corpus(workspace.recipe({"data": data})).cache_digest

    first = digest([[1] * 20, [1] * 30], "a")
    assert digest([[1] * 20, [1] * 30], "b") == first
    assert digest([[1] * 20, [1] * 29 + [2]], "a") != first
    assert digest([[1] * 30, [1] * 20], "a") != first


class Damages(Probe):
    def on_step_end(self, event):
        if event.step == 2 and event.run.ranks.is_main:
            for path in event.run.recipe.data.cache_dir.glob("*/tokens.bin"):
                path.write_bytes(bytes(path.stat().st_size))


def test_ranks_that_meet_damage_mid_run_end_with_a_clean_runs_losses(workspace):
    changes = {"data.cache_dir": workspace.folder / "cache", "data.prefetch": 1}
    changes |= {"train.train_iters": 8, "hooks.checkpoint": False, "model.num_layers": 1}
    jobs = {"clean": (workspace.recipe(changes), [])}
    jobs["damaged"] = workspace.recipe(changes), [Damages()]
    outcomes = in_one_launch(jobs, 2)[0]
    assert outcomes["damaged"].history == outcomes["clean"].history
    assert any(next(workspace.folder.glob("cache/*/tokens.bin")).read_bytes())


def test_prepare_check_rebuilds_and_says_so(workspace):
    cache = workspace.folder / "cache"
    changes = [f"data.cache_dir={cache}", "data.packing=true"]
    assert command("prepare", workspace.file, *changes).returncode == 0
    written = {path: path.read_bytes() for path in cache.glob("*/*")}
    for name in ("tokens.bin", "pieces.bin"):
        flip_a_byte(next(cache.glob(f"*/{name}")))
    done = command("prepare", workspace.file, *changes, "--check")
    assert (done.returncode, done.stderr.count("The token cache is damaged")) == (0, 2)
    assert {path: path.read_bytes() for path in cache.glob("*/*")} == written
