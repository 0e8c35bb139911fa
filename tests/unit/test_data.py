import codecs
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import prose

from megatron_bridge import InputError
from megatron_bridge.config.sections import DataConfig
from megatron_bridge.data import cache, sources
from megatron_bridge.data.corpus import open_corpus

TEXT = "Ünïcode, and\n\n  indented lines\nend.\n"
RECORDS = '{"text": "first\\nline"}\n{"id": 2, "text": "zweite Größe"}\n'
END = 256


def tokens_of(path, **settings):
    return open_corpus(DataConfig(train=path, **settings), 1).splits["train"].tokens.tolist()


def as_saved(text):
    return [
        text.encode(),
        text.rstrip().encode(),
        (text + "\n\n").encode(),
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + text.encode(),
        *(text.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ]


@pytest.mark.parametrize("saved", as_saved(TEXT))
def test_text_as_people_save_it(workspace, saved):
    assert tokens_of(workspace.write("a.TXT", saved)) == [*TEXT.rstrip().encode(), END]


@pytest.mark.parametrize(
    "saved",
    [
        *as_saved(RECORDS),
        "\n \n" + RECORDS.replace("}\n", '}\n{"text": ""}\n\ufeff{"text": null}\n'),
    ],
)
def test_json_lines_as_people_save_them(workspace, saved):
    expected = [*b"first\nline", END, *"zweite Größe".encode(), END]
    assert tokens_of(workspace.write("a.JSONL", saved)) == expected


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.booleans())
def test_any_documents_come_back_from_json_lines(shared_workspace, documents, ascii_only):
    lines = [json.dumps({"body": text}, ensure_ascii=ascii_only) for text in documents]
    shared_workspace.runs += 1
    path = shared_workspace.write(f"{shared_workspace.runs}.jsonl", "\n".join(lines))
    assert tokens_of(path, text_field="body") == [
        t for text in documents for t in (*text.encode(), END)
    ]


def test_a_stray_zero_does_not_make_text_binary(workspace):
    assert tokens_of(workspace.write("a.txt", "ordinary\0text")) == [*b"ordinary\0text", END]


def test_half_an_emoji_becomes_the_replacement_character(workspace):
    assert tokens_of(workspace.write("a.jsonl", r'{"text": "a\ud83d"}')) == [
        *"a\ufffd".encode(),
        END,
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', r"a.jsonl, line 3: broken JSON"),
        (
            "a.jsonl",
            '{"content": "a"}',
            "line 1: there is no field 'text'.*'content'. Set data.text_field",
        ),
        ("a.jsonl", '{"text": [1]}', "line 1: the field 'text' holds list"),
        ("a.json", '[{"text": "a"}]', "line 1: this is not an object"),
        ("a.jsonl", '{"text": ""}', "holds no text"),
        ("a.jsonl", '{"text": "' + "a" * 99 + '"}', "line 1: a record is limited to 64 characters"),
        (
            "a.txt",
            b"one\ntwo\ncaf\xe9\n",
            "a.txt, line 3: this is not UTF-8 text. Save the file as UTF-8",
        ),
        ("a.txt", bytes(range(256)), "holds binary data"),
    ],
)
def test_bad_data_is_named_by_file_and_line(workspace, monkeypatch, name, content, message):
    monkeypatch.setattr(sources, "MAX_RECORD_CHARACTERS", 64)
    with pytest.raises(InputError, match=message):
        tokens_of(workspace.write(name, content), cache_dir=workspace.folder / "cache")
    assert {path.suffix for path in (workspace.folder / "cache").iterdir()} <= {".lock"}


def test_samples_tile_the_text_and_splits_share_no_token(workspace):
    corpus = open_corpus(
        DataConfig(train=workspace.write("a.txt", prose(999)), split=[0.9, 0.1]), 8
    )
    train, valid = corpus.splits["train"], corpus.splits["valid"]
    assert (len(train), len(valid)) == (112, 12)
    fields = train.read(np.arange(112))
    assert bytes(fields["tokens"].flatten().tolist()).decode() == prose(896)
    assert bytes(fields["labels"].flatten().tolist()).decode() == prose(897)[1:]
    assert bytes(valid.read(np.array([0]))["tokens"][0].tolist()).decode() == prose(908)[900:]


def test_a_file_is_tokenised_once_and_again_when_it_or_the_cache_changes(workspace, monkeypatch):
    reads = []
    monkeypatch.setattr(
        cache, "read_passages", lambda *a: reads.append(a) or sources.read_passages(*a)
    )
    path, folder = workspace.write("a.txt", "before"), workspace.folder / "cache"
    with ThreadPoolExecutor(4) as ranks:
        results = list(ranks.map(lambda _: tokens_of(path, cache_dir=folder), range(4)))
    assert (results, len(reads)) == ([[*b"before", END]] * 4, 1)
    os.truncate(next(folder.glob("*.bin")), 4)
    assert tokens_of(path, cache_dir=folder) == [*b"before", END]
    path.write_text("after!")
    assert (tokens_of(path, cache_dir=folder), len(reads)) == ([*b"after!", END], 3)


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
    monkeypatch.setattr(sources, "_BLOCK_CHARACTERS", 500)
    path = workspace.write("a.txt", text)
    assert len(list(sources.read_passages(str(path), "text"))) > 30
    expected = [*reference(text)["input_ids"], reference.eos_token_id]
    assert tokens_of(path, tokenizer=workspace.folder / "pairs") == expected
    (outcome,) = workspace.fit({"data": {"train": path, "tokenizer": workspace.folder / "pairs"}})
    assert outcome.column("loss")[0] == pytest.approx(np.log(600), abs=0.1)
