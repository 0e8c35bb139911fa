"""Tokens that other programs wrote: Megatron's indexed files, NumPy and Zarr."""

import os

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import END, documents, json_lines, samples_of

from megatron_bridge import InputError
from megatron_bridge.data.stores import base
from megatron_bridge.data.stores.arrays import NumpyTokens, ZarrTokens
from megatron_bridge.data.stores.indexed import (
    IndexedDataset,
    IndexedDatasetBuilder,
    IndexedTokens,
    write_indexed,
)

TEXTS = documents(30)
DOCUMENTS = [[*text.encode(), END] for text in TEXTS]


def write_megatron(prefix, documents, dtype=np.uint16):
    """Each document as two sequences, as with Megatron's --split-sentences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for ids in documents:
        builder.add_item(torch.tensor(ids[:1]))
        builder.add_item(torch.tensor(ids[1:]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix.with_suffix(".idx")


def write_numpy(stem, documents, dtype=np.int32):
    np.save(stem, np.concatenate(documents).astype(dtype))
    return stem.with_suffix(".npy")


def write_zarr(stem, documents, dtype=np.int32):
    group = zarr.open_group(stem.with_suffix(".zarr"), mode="w")
    group.create_array("input_ids", data=np.concatenate(documents).astype(dtype), chunks=(50,))
    group.create_array("scores", data=np.ones(3))
    return stem.with_suffix(".zarr")


WRITERS = [pytest.param(write_megatron, marks=pytest.mark.engine), write_numpy, write_zarr]


@pytest.mark.parametrize("write", WRITERS)
def test_token_files_give_the_samples_of_their_text(workspace, write):
    text, folder = workspace.write("a.jsonl", json_lines(TEXTS)), workspace.folder / "shards"
    folder.mkdir()
    whole = write(workspace.folder / "whole", DOCUMENTS)
    for number, part in enumerate([DOCUMENTS[:7], DOCUMENTS[7:8], DOCUMENTS[8:]]):
        write(folder / f"part{number}", part)
    for packing, kept_whole in [(False, False), (True, False), (True, True)]:
        settings = {"packing": packing, "whole_documents": kept_whole}
        expected = samples_of(workspace, text, **settings)
        for source in (whole, folder, folder / "part*"):
            assert samples_of(workspace, source, **settings) == expected


@pytest.mark.parametrize(
    ("write", "place"),
    [
        (write_megatron, "a.bin, document 2"),
        (write_numpy, "a.npy, index 22"),
        (write_zarr, "a.zarr, index 22"),
    ],
)
def test_an_id_beyond_the_vocabulary_is_named_by_its_place(workspace, monkeypatch, write, place):
    path = write(workspace.folder / "a", [[1] * 20, [1, 2, 70000, *[1] * 60]], np.int32)
    message = f"{place}: the id 70000 is outside the vocabulary of 257. Set data.tokenizer"
    with pytest.raises(InputError, match=message):
        samples_of(workspace, path)
    assert 70000 in samples_of(workspace, path, {"model.vocab_size": 70001})[1]["tokens"]
    monkeypatch.setattr(base, "_READ_WHOLE_UP_TO", 8)  # a large file is checked as it is read
    monkeypatch.setattr(base, "_PROBE", 2)
    with pytest.raises(InputError, match=message):
        workspace.fit({"data.train": path})


@pytest.mark.engine
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("write", "suffix", "size", "message"),
    [
        (
            write_megatron,
            ".bin",
            50,
            "a.bin ends in document 2: it holds 25 tokens, and a.idx desc",
        ),
        (write_megatron, ".bin", 0, "a.bin"),
        (write_megatron, ".idx", 50, "a.idx and a.bin are not a whole Megatron dataset"),
        (write_megatron, ".idx", 12, "a.idx and a.bin are not a whole Megatron dataset"),
        (write_numpy, ".npy", 150, "a.npy is not a whole NumPy array"),
        (write_zarr, ".zarr/input_ids/c/0", 9, "a.zarr, index 0: a chunk is damaged"),
    ],
)
def test_a_truncated_file_is_named(workspace, write, suffix, size, message):
    path = write(workspace.folder / "a", [[1] * 20] * 3)
    os.truncate(workspace.folder / f"a{suffix}", size)
    with pytest.raises(InputError, match=message):
        samples_of(workspace, path)


def test_a_row_of_a_table_of_ids_is_a_sample(workspace):
    rows = np.arange(5 * 17).reshape(5, 17)
    np.save(workspace.folder / "a.npy", np.asfortranarray(rows))
    zarr.create_array(workspace.folder / "a.zarr", data=rows, chunks=(2, 5))
    for name in ("a.npy", "a.zarr"):
        samples = samples_of(workspace, workspace.folder / name)
        assert [each["tokens"] + each["labels"][-1:] for each in samples] == rows.tolist()
    np.save(workspace.folder / "a.npy", rows / 2)
    with pytest.raises(InputError, match=r"holds float64 values in the shape \(5, 17\)"):
        samples_of(workspace, workspace.folder / "a.npy")


@pytest.fixture(scope="module")
def stores(shared_workspace):
    folder, ids = shared_workspace.folder, np.arange(240)
    zarr.create_array(folder / "flat.zarr", data=ids, chunks=(7,), shards=(28,))
    zarr.create_array(folder / "rows.zarr", data=ids.reshape(-1, 6), chunks=(3, 4))
    parts = [write_numpy(folder / f"{at}", [ids[at : at + 8]]) for at in range(0, 240, 8)]
    return [
        *(ZarrTokens(folder / name, 257, END, "") for name in ("flat.zarr", "rows.zarr")),
        base.ConcatenatedStore([NumpyTokens(part, 257, END) for part in parts]),
    ]


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 40)), min_size=1, max_size=6))
def test_ranges_that_are_read_together_are_each_whole(stores, wanted):
    ranges = [(start, start + length) for start, length in wanted]
    for store in stores:
        assert [s.ids.tolist() for s in store.read(ranges)] == [list(range(*r)) for r in ranges]


@pytest.mark.engine
def test_megatron_reads_what_we_write_and_70000_is_not_cut_to_16_bits(workspace, monkeypatch):
    monkeypatch.setattr(base, "_SCAN_BLOCK", 10)
    written = [[70000, 65536, *range(8)], [3, 4], list(range(37)), *DOCUMENTS]
    store = IndexedTokens(write_megatron(workspace.folder / "a", written, np.int64), 70001)
    write_indexed(store, workspace.folder / "b", 70001)
    dataset = IndexedDataset(str(workspace.folder / "b"))
    assert [dataset[index].tolist() for index in range(len(dataset))] == written
    assert dataset.document_indices.tolist() == list(range(len(written) + 1))
