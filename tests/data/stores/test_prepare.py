"""From files of text to the token cache."""

import codecs
import gc
import gzip
import json
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
import transformers
import zstandard
from support import END, documents, json_lines, prose, samples_of

from megatron_bridge import InputError, Recipe
from megatron_bridge.data import formats
from megatron_bridge.data.formats import finding, plain_text
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.stores import prepare
from megatron_bridge.data.workers import Workers
from megatron_bridge.garbage_collection import collector_paused
from megatron_bridge.planning.plan import make_plan


def store_of(path, workers=1, **settings):
    data = {"model.seq_length": 1, "data": {"train": path, **settings}}
    recipe = Recipe.load("tiny", data | {"data.split": None, "hooks.evaluation": False})
    return open_corpus(recipe, workers=workers).splits["train"][0].store


def tokens_of(path, **settings):
    return [token for _, span in store_of(path, **settings).scan() for token in span.ids.tolist()]


def test_every_format_as_people_save_it_gives_the_clean_files_samples(workspace):
    texts = [text.upper() for text in documents(20)]
    lines = json_lines(texts)
    untidy = lines.replace("}\n", '}\r\n\r\n{"text": ""}\r\n{"text": null}\r\n', 3).rstrip()
    pyarrow.parquet.write_table(pyarrow.table({"text": [None, *texts]}), workspace.folder / "a.PQ")
    files = {
        "a.JSONL": codecs.BOM_UTF8 + untidy.encode(),
        "a.jsonl.gz": gzip.compress(lines.encode("utf-16")),
        "a.jsonl.ZST": zstandard.compress(lines.encode()),
        "a.json": json.dumps([{"text": text} for text in texts], indent=2),
        "a.CSV": "id;text\r\n\r\n0;\r\n" + "\r\n".join(f"1;{text}" for text in texts),
        "a.fa": "".join(f">id\n{text[:3].lower()}\n{text[3:]}\n\n" for text in texts),
    }
    for number, text in enumerate(texts):
        workspace.write(f"folder/{number:02d}.txt", text + "\n")
    clean = samples_of(workspace, workspace.write("clean.jsonl", lines), whole_documents=True)
    paths = [workspace.write(name, content) for name, content in files.items()]
    for path in [*paths, *(workspace.folder / name for name in ("a.PQ", "folder", "*/*.txt"))]:
        assert samples_of(workspace, path, whole_documents=True) == clean, path
    assert samples_of(workspace, workspace.folder / "a.fa") == clean


def test_a_chat_is_one_sample_with_loss_on_its_answers(workspace):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Sum?"), ("assistant", "4")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns]}
    path = workspace.write(
        "a.jsonl", json_lines(["before"]) + json.dumps(chat) + "\n" + json_lines(["after"])
    )
    trained = [
        bytes(
            label
            for label, mask in zip(each["labels"], each["loss_mask"], strict=True)
            if mask and label != END
        )
        for each in samples_of(workspace, path, {"model.seq_length": 200})
    ]
    assert trained == [b"efore", b"Hello<|im_end|>4<|im_end|>", b"fter"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', r"a.jsonl, line 3: broken JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1: there is no field 'text'.*'body'. Set data.text_f"),
        ("a.jsonl", '{"input_ids": [1, 257]}', "a.jsonl, line 1: .* holds the id 257"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", "a.txt, line 3: this is not UTF-8 text"),
    ],
)
def test_bad_data_is_named_by_file_and_line_and_leaves_no_entry(workspace, name, content, message):
    with pytest.raises(InputError, match=f"data.train: .*{message}"):
        tokens_of(workspace.write(name, content), cache_dir=workspace.folder / "cache")
    assert {path.suffix for path in (workspace.folder / "cache").iterdir()} <= {".lock"}


def test_a_file_without_text_is_refused(workspace):
    with pytest.raises(InputError, match="holds no text"):
        tokens_of(workspace.write("a.jsonl", '{"text": ""}'))


def test_samples_tile_the_text_and_splits_share_no_token(workspace):
    path = workspace.write("a.txt", prose(999))
    train, valid = (
        samples_of(workspace, path, {"model.seq_length": 8}, of=name, split=[0.9, 0.1])
        for name in ("train", "valid")
    )
    assert (len(train), len(valid)) == (112, 12)
    assert b"".join(bytes(each["tokens"]) for each in train).decode() == prose(896)
    assert b"".join(bytes(each["labels"]) for each in train).decode() == prose(897)[1:]
    assert bytes(valid[0]["tokens"]).decode() == prose(908)[900:]


def test_a_file_is_tokenised_once_and_again_when_it_or_the_cache_changes(workspace, monkeypatch):
    reads, read = [], formats.read_records
    monkeypatch.setattr(formats, "read_records", lambda *a: reads.append(a[0].name) or read(*a))
    monkeypatch.setattr(prepare, "_ENTRY_BYTES", 1)
    path, cache = workspace.write("in/a.txt", "before"), workspace.folder / "cache"
    workspace.write("in/b.txt", "same")
    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(lambda _: tokens_of(path.parent, cache_dir=cache), range(4)))
    assert (results, sorted(reads)) == ([[*b"before", END, *b"same", END]] * 4, ["a.txt", "b.txt"])
    path.write_text("after!")
    assert tokens_of(path.parent, cache_dir=cache) == [*b"after!", END, *b"same", END]
    assert reads[2:] == ["a.txt"]
    for damaged in cache.glob("*/starts.bin"):
        os.truncate(damaged, 4)
    assert (tokens_of(path, cache_dir=cache), reads[3:]) == ([*b"after!", END], ["a.txt"])


def test_workers_write_what_one_process_does_and_report_its_errors(workspace, monkeypatch):
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 2000)
    pairs = "".join(json.dumps({"prompt": text, "completion": "a"}) + "\n" for text in "xy")
    lines = json_lines(documents(100)) + pairs + json_lines(documents(100))
    path = workspace.write("a.jsonl", lines)
    one, three = (store_of(path, n, cache_dir=workspace.folder / f"cache{n}") for n in (1, 3))
    assert one.digest == three.digest
    assert (~next(three.scan())[1].trained).sum() == 2
    assert three.locate(three.length - 1) == f"{path}, line 202"
    with pytest.raises(InputError, match="line 203: there is no field 'text'"):
        store_of(workspace.write("a.jsonl", lines + '{"id": 1}'), workers=3)


def test_a_worker_leaves_its_parents_garbage_alone():
    class Cycle:
        pass

    def collect(_):
        gc.collect()
        return gc.isenabled(), garbage() is not None

    with collector_paused():
        cycle = Cycle()
        cycle.itself, garbage = cycle, weakref.ref(cycle)
        del cycle
        with closing(Workers(collect, 1)) as workers:
            assert list(workers.map([0])) == [(True, True)]


def test_an_error_while_workers_send_large_results_does_not_hang(workspace):
    path = workspace.write("a.jsonl", json_lines([prose(20_000)] * 450) + "{broken")
    with pytest.raises(InputError, match="line 451: broken JSON"):
        store_of(path, workers=4)


def test_a_new_file_costs_only_its_own_entry(workspace, monkeypatch):
    monkeypatch.setattr(prepare, "_ENTRY_BYTES", 40)
    cache = workspace.folder / "cache"
    for name in range(10, 50):
        workspace.write(f"in/{name}.txt", "ten bytes.")
    store_of(workspace.folder / "in", cache_dir=cache)
    before = len(list(cache.glob("*/")))
    store_of(workspace.write("in/0.txt", "ten bytes.").parent, cache_dir=cache)
    assert (before > 4, len(list(cache.glob("*/")))) == (True, before + 1)


def save_tokenizer(folder, tokenizer, **special):
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder)
    return wrapped


def test_token_70000_is_never_stored_in_16_bits(workspace):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(70_001)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "w1 $A", special_tokens=[("w1", 1)]
    )
    save_tokenizer(workspace.folder / "words", words, bos_token="w1", eos_token="w2")
    path = workspace.write("a.jsonl", '{"text": "w70000 w65536"}\n{"text": "w9"}')
    assert tokens_of(path, tokenizer=workspace.folder / "words") == [1, 70000, 65536, 2, 1, 9, 2]


def test_a_long_file_read_in_blocks_gets_the_tokens_of_the_whole(workspace, monkeypatch):
    text = prose(20_000).replace(". ", ".\n").replace(": ", ":\n\n    ").strip()
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([text], vocab_size=600, special_tokens=["<end>"], show_progress=False)
    reference = save_tokenizer(workspace.folder / "pairs", pairs._tokenizer, eos_token="<end>")
    monkeypatch.setattr(plain_text, "_BLOCK_CHARACTERS", 500)
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 2000)
    path = workspace.write("a.txt", text)
    assert len(list(plain_text.read_plain_text(path))) > 30
    expected = [*reference(text)["input_ids"], reference.eos_token_id]
    assert tokens_of(path, tokenizer=workspace.folder / "pairs", workers=2) == expected
    assert tokens_of(path) != expected  # another tokenizer, another entry
    (outcome,) = workspace.fit({"data": {"train": path, "tokenizer": workspace.folder / "pairs"}})
    assert outcome.column("loss")[0] == pytest.approx(np.log(600), abs=0.1)


def test_a_start_lists_a_folder_once_and_misses_no_file_before_it_tokenises(workspace, monkeypatch):
    folder, listed, list_folder = workspace.folder / "texts", [], finding.list_folder
    folder.mkdir()
    (folder / "a.txt").write_text("".join(documents(50)))
    monkeypatch.setattr(finding, "list_folder", lambda at: listed.append(at) or list_folder(at))
    cache = workspace.folder / "own-cache"
    data = {"data.train": folder, "data.cache_dir": cache}
    with pytest.raises(InputError, match=r"data\.train\.1: there is no file"):
        open_corpus(workspace.recipe(data | {"data.train": [folder, folder / "b.txt"]}))
    assert not cache.exists()
    listed.clear()
    make_plan(workspace.recipe(data), (), 1)
    assert listed == [str(folder)]
