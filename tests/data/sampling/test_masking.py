import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from proteins import ESM2, fasta, proteins
from support import command

from megatron_bridge import RecipeError
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import read_rows
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.tokenizers import ProteinTokenizer
from megatron_bridge.planning.replay import samples_of_step

CLS, PAD, EOS, UNKNOWN, MASK = 0, 1, 2, 3, 32


def whole_split(workspace, source, overrides=(), datasets=None):
    recipe = workspace.recipe(ESM2, {"data.train": source}, dict(overrides))
    corpus = open_corpus(recipe, datasets)
    size = corpus.size("train")
    draw, cpu = Draw.of_ids(np.arange(size), [size]), torch.device("cpu")
    collator = Collator(size, 32, recipe.data.packing, cpu, masking=corpus.masking)
    return collator.collate(draw, read_rows(corpus.splits["train"], draw))[0]


def first_step(workspace, source, count, overrides=()):
    sizes = {"train.global_batch_size": count, "train.micro_batch_size": 1}
    recipe = workspace.recipe(ESM2, sizes, {"data.train": source}, dict(overrides))
    return samples_of_step(recipe, open_corpus(recipe), 1)


def texts(samples):
    return ["".join(t for t, _ in each.passages) for s in samples for each in s.documents]


@pytest.mark.parametrize("packing", [False, True])
def test_shares_are_berts_and_spare_special_tokens_and_padding(workspace, packing):
    file = workspace.write("p.fasta", fasta(sequences := proteins(6000, longest=30)))
    batch = whole_split(workspace, file, {"data.packing": packing})
    tokens, labels, chosen = batch.tokens, batch.labels, batch.loss_mask.bool()
    residues = labels > UNKNOWN
    assert residues.sum() == sum(map(len, sequences))
    assert not (chosen & ~residues).any()
    assert torch.equal(tokens[~chosen & (tokens != PAD)], labels[~chosen & (tokens != PAD)])
    assert chosen.sum() / residues.sum() == pytest.approx(0.15, abs=0.005)
    given = tokens[chosen]
    assert (given == MASK).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (given == labels[chosen]).float().mean() == pytest.approx(0.1 + 0.1 / 28, abs=0.01)
    assert given.min() > UNKNOWN
    for row, lengths in zip(tokens[:200], batch.document_lengths.tolist(), strict=False):
        for each in filter(len, row.split(lengths)):
            assert (each == PAD).all() or (each[0], each[-1]) == (CLS, EOS)


def test_each_epoch_and_seed_mask_afresh_and_the_same_position_alike(workspace):
    file = workspace.write("one.fasta", fasta(["ACDEFGHIKL" * 3]))
    samples = first_step(workspace, file, 8)
    assert len({tuple(each.labels) for each in samples}) == 1
    assert len({tuple(each.tokens) for each in samples}) == 8
    assert first_step(workspace, file, 3) == samples[:3]
    assert first_step(workspace, file, 3, {"seed": 1}) != samples[:3]
    (everything,) = first_step(workspace, file, 1, {"data.mlm_probability": 1})
    assert everything.loss_mask == [0, *[1] * 30, 0]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("rule", ["divide", "truncate", "drop"])
def test_a_long_protein_is_marked_only_at_its_true_ends(workspace, rule, streaming):
    fits, long = "M" * 30, "A" * 15 + "C" * 16
    source = {"path": str(workspace.write("p.fasta", fasta([fits, long]))), "streaming": streaming}
    expected = {
        "divide": ["<cls>" + "A" * 15, "C" * 16 + "<eos>"],
        "truncate": [f"<cls>{long}"],
        "drop": [],
    }[rule] + [f"<cls>{fits}<eos>"]
    samples = first_step(workspace, source, len(expected), {"data.too_long": rule})
    assert sorted(texts(samples)) == sorted(expected)


@pytest.mark.parametrize("streaming", [False, True])
def test_tables_give_what_fasta_does(workspace, streaming):
    sequences = proteins(40)
    pq.write_table(pa.table({"sequence": sequences}), workspace.folder / "p.parquet")
    workspace.write("p.csv", "sequence\n" + "\n".join(sequences).lower())
    workspace.write("p.fasta", fasta(sequences))
    sources = [
        {"path": str(workspace.folder / f"p.{kind}"), "streaming": streaming}
        for kind in ("fasta", "parquet", "csv")
    ]
    first, *others = ([s.tokens for s in first_step(workspace, each, 8)] for each in sources)
    assert others == [first, first]


def test_a_streamed_hugging_face_dataset_gives_whole_proteins(workspace):
    sequences = proteins(12, longest=30)
    (folder := workspace.folder / "dataset").mkdir()
    pq.write_table(pa.table({"sequence": sequences}), folder / "train.parquet")
    samples = first_step(workspace, {"path": f"hf:{folder}", "streaming": True}, 12)
    assert sorted(texts(samples)) == sorted(f"<cls>{each}<eos>" for each in sequences)


def test_a_python_dataset_is_masked_unless_it_has_labels(workspace):
    ids = [CLS, 5, MASK, 7, EOS]
    items = [
        {"input_ids": [CLS, 5, 6, 7, EOS]},
        {"input_ids": ids, "labels": [-100, -100, 6, -100, -100]},
    ]
    batch = whole_split(workspace, "python:train", {"data.mlm_probability": 1}, {"train": items})
    assert batch.loss_mask[:, :6].tolist() == [[0, 1, 1, 1, 0, 0], [0, 0, 1, 0, 0, 0]]
    assert batch.labels[:, 2].tolist() == [6, 6]
    assert batch.tokens[1, :6].tolist() == [*ids, PAD]


def test_the_built_in_tokenizer_reads_odd_residues():
    (ids,) = ProteinTokenizer().encode(["Mk T\nJé*X-"])
    assert ProteinTokenizer().decode(ids) == "MKT<unk>X-"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.tokenizer": "bytes"}, "has no mask token"),
        ({"model.mask_token_id": 5}, "mask token is 32"),
        ({"data.whole_documents": False}, "reads only whole documents"),
        ({"data.mlm_probability": 0}, "mlm_probability"),
        ({}, "does not say where a sequence ends"),
    ],
)
def test_what_cannot_be_masked_is_refused(workspace, overrides, message):
    with pytest.raises(RecipeError, match=message):
        open_corpus(workspace.recipe(ESM2, overrides))


def test_the_data_command_marks_what_is_predicted(workspace):
    file = workspace.write("p.fasta", fasta(["MKTAY"]))
    arguments = "data", "esm2-8m", f"data.train={file}", "data.mlm_probability=1"
    assert "| <cls>[MKTAY]<eos>" in command(*arguments, cwd=workspace.folder).stdout
    line = command(*arguments, "--json", cwd=workspace.folder).stdout.splitlines()[0]
    assert MASK in json.loads(line)["tokens"]
