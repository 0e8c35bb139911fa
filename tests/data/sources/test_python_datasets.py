"""Datasets that a program hands over: PyTorch's and Hugging Face's."""

import random

import datasets
import numpy as np
import pytest
import torch
from support import documents, json_lines, samples_of

from megatron_bridge import InputError, Trainer
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.planning.plan import with_datasets

TEXTS = documents(20)


def given(workspace, dataset, **settings):
    return samples_of(workspace, "python:own", datasets={"own": dataset}, **settings)


def test_texts_in_any_container_give_the_samples_of_their_file(workspace):
    expected = samples_of(workspace, workspace.write("a.jsonl", json_lines(TEXTS)))
    table = datasets.Dataset.from_dict({"text": TEXTS})
    for dataset in (TEXTS, [{"text": text} for text in TEXTS], table, table.with_format("torch")):
        assert given(workspace, dataset) == expected
    assert given(workspace, TEXTS[::-1]) != expected
    workspace.write("hub/train.jsonl", json_lines(TEXTS))
    workspace.write("hub/validation.jsonl", json_lines(TEXTS[:9]))
    table.save_to_disk(workspace.folder / "saved")
    code = workspace.write("mine.py", f"def build():\n    return {TEXTS!r}")
    hub = f"hf:{workspace.folder}/hub"
    for source in (hub, workspace.folder / "saved", f"{code}:build"):
        assert samples_of(workspace, source) == expected
    streamed = {"path": hub, "streaming": True, "max_records": 5}
    assert samples_of(workspace, hub, valid=streamed, of="valid") == given(workspace, TEXTS[:5])


@pytest.mark.parametrize(
    ("item", "labels", "mask"),
    [
        (torch.tensor([5, 6, 7, 8]), [6, 7, 8], [1, 1, 1]),
        ({"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}, [0, 7, 8], [0, 1, 1]),
        ({"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1]}, [6, 7, 8], [1, 1, 1]),
        (
            {"tokens": [5, 6, 7], "labels": [1, 2, 3], "loss_mask": [1, 0, 0.5]},
            [1, 2, 3],
            [1, 0, 0.5],
        ),
        ((np.array([5, 6, 7]), np.array([9, -1, 9])), [9, 0, 9], [1, 0, 1]),
    ],
)
def test_an_item_of_token_ids_is_one_sample(workspace, item, labels, mask):
    (sample,) = given(workspace, [item])
    expected = {"tokens": [5, 6, 7], "labels": labels, "loss_mask": mask}
    assert {name: sample[name] for name in expected} == {
        k: v + [0] * 13 for k, v in expected.items()
    }


def test_other_numbers_of_an_item_reach_the_batch(workspace):
    items = [{"input_ids": [1, 2], "reward": number / 2, "note": "text"} for number in range(3)]
    assert [sample["reward"] for sample in given(workspace, items)] == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (
            [[1, 2], [1] * 18],
            "own, item 1: it has 17 tokens to predict, and model.seq_length is 16",
        ),
        ([[1, 300]], "item 0: the id 300 is outside the vocabulary of 257"),
        ([{"image": torch.ones(2)}], "item 0: expected a row of whole numbers as its tokens"),
        ([{"input_ids": [1, 2], "labels": [1]}], "expected a row of 2 numbers as labels"),
        (["a", 3], "item 1: expected text"),
        ([], "python:own is empty"),
        (iter("a"), "Give a dataset with __len__ and __getitem__"),
    ],
)
def test_a_bad_item_is_named(workspace, dataset, message):
    with pytest.raises(InputError, match=message):
        given(workspace, dataset)


def test_padding_and_masks_of_tokenised_records_are_kept_out_of_the_loss(workspace):
    padded = {"input_ids": [[5, 6, 7, 0, 0]], "attention_mask": [[1, 1, 1, 0, 0]]}
    masked = padded | {"text": ["other"], "labels": [[-100, -100, 7, 0, 0]]}
    for columns, mask in [(padded, [1, 1]), (masked, [0, 1])]:
        (sample,) = given(workspace, datasets.Dataset.from_dict(columns), whole_documents=True)
        assert (sample["labels"][:3], sample["loss_mask"]) == ([6, 7, 0], mask + [0] * 14)


class RandomTexts(list):
    def __getitem__(self, index):
        return str(random.random())


def test_random_texts_are_seeded_and_a_random_stream_is_refused(workspace):
    assert given(workspace, RandomTexts(TEXTS)) == given(workspace, RandomTexts(TEXTS))
    stream = datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()
    with pytest.raises(InputError, match="gives other records each time that it is read"):
        given(workspace, stream.map(lambda row: {"text": str(random.random())}))


def test_a_given_test_set_leaves_the_validation_share_held_out(workspace):
    recipe = workspace.recipe({"data.split": [8, 1, 1]})
    assert with_datasets(recipe, {"test": TEXTS}).data.shares == {"train": 8, "valid": 1}


def test_a_dataset_needs_a_place_in_the_recipe_and_a_place_its_dataset(workspace):
    with pytest.raises(InputError, match="the recipe has no source python:trian"):
        Trainer(workspace.recipe(), datasets={"trian": TEXTS}).fit()
    with pytest.raises(InputError, match=r"data.train: give that dataset, as in Trainer\("):
        workspace.fit({"data.train": "python:own"})


class Augmented:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return [index, random.randrange(200), np.random.randint(200), int(torch.randint(200, ()))]


def test_a_random_item_depends_on_its_turn_alone_and_disturbs_no_generator(workspace):
    corpus = open_corpus(workspace.recipe({"data.train": "python:own"}), {"own": Augmented()})
    samples, turns = corpus.splits["train"][0].content, np.array([0, 4, 0, 8, 4])

    def read():
        return [each.labels.tolist() for each in samples.read(0 * turns, turns)]

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, labels = states(), read()
    assert states() == before
    assert (labels[0], labels[1]) == (labels[2], labels[4])
    assert all(len(set(column)) == 3 for column in zip(*labels, strict=True))
    with corpus.read_by_workers(2):
        assert read() == labels
