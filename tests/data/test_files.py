"""Sources that change under a run, and more sources than can stay open."""

import os
import resource
import shutil
import time
from contextlib import closing

import datasets
import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from support import json_lines

from megatron_bridge import InputError
from megatron_bridge.data import files
from megatron_bridge.data.loading.feed import Feed, read_rows
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.sources import shards
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.stores import prepare
from megatron_bridge.data.stores.indexed import IndexedDatasetBuilder

COUNT = 20_000


def write(folder, name, token):
    folder.mkdir(exist_ok=True)
    path, ids = folder / name, np.full(COUNT, token, np.uint16)
    texts = [chr(token) * 100] * (COUNT // 100)
    match name:
        case "a.npy":
            np.save(path, ids)
        case "a.bin" | "a.idx":
            builder = IndexedDatasetBuilder(str(folder / "a.bin"), np.uint16)
            for row in ids.reshape(-1, 10 if token == 100 else 8):
                builder.add_document(row, [len(row)])
            builder.finalize(str(folder / "a.idx"))
        case "a.zarr/c/1":
            zarr.create_array(folder / "a.zarr", data=ids, chunks=(COUNT // 2,), compressors=None)
        case "a.zarr.zip":
            with zarr.storage.ZipStore(path, mode="w") as store:
                zarr.create_array(store, data=ids, chunks=(COUNT // 2,))
        case "a.jsonl":
            path.write_text(json_lines(texts))
        case "a.arrow":
            pyarrow.feather.write_feather(
                pyarrow.table({"text": texts}), path, "uncompressed", None, 9
            )
        case "a.parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=9)
    return path


def overwrite_and_keep_the_time(path, other):
    status = path.stat()
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "rewritten": lambda path, other: shutil.copyfile(other, path),
    "rewritten with its old mtime": overwrite_and_keep_the_time,
    "truncated": lambda path, _: os.truncate(path, 100),
    "replaced": lambda path, other: other.replace(path),
    "deleted": lambda path, _: path.unlink(),
}


def next_tick():
    time.sleep(0.012)  # a file's times may be as coarse as 10 ms


def open_source(workspace, path, **source):
    path = path.parent.parent if path.name == "1" else path
    data = {"train": {"path": path, **source}, "packing": True, "whole_documents": False}
    content = open_corpus(workspace.recipe({"data": data})).splits["train"][0].content
    next_tick()
    return content


def read_all(samples):
    indices = np.arange(0, len(samples), 50)
    return [(s.tokens.tolist(), s.document_lengths) for s in samples.read(indices, indices)]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.idx", "a.zarr/c/1", "a.zarr.zip"])
def test_a_token_file_that_changes_is_named_or_gives_its_old_contents(workspace, name, change):
    path, other = write(workspace.folder / "x", name, 100), write(workspace.folder / "y", name, 101)
    samples = open_source(workspace, path)
    expected = read_all(samples)
    CHANGES[change](path, other)
    if change in ("replaced", "deleted") and "zarr" not in name:
        assert read_all(samples) == expected
        files._recently_opened.clear()
    with pytest.raises(InputError, match=f"{path} was (changed|deleted)"):
        read_all(samples)


def test_a_zarr_store_that_is_swapped_for_an_older_one_or_removed_is_named(workspace):
    for folder, token in [("x", 100), ("y", 101)]:
        write(workspace.folder / folder, "a.zarr/c/1", token)
    samples = open_source(workspace, workspace.folder / "x/a.zarr")
    (workspace.folder / "x").rename(workspace.folder / "z")
    with pytest.raises(InputError, match=r"x/a\.zarr/c/0 was deleted"):
        read_all(samples)
    (workspace.folder / "y").rename(workspace.folder / "x")
    with pytest.raises(InputError, match=r"x/a\.zarr/c/0 was changed"):
        read_all(samples)


def harmless_changes(path):
    backup = next(each for each in path.parents if each.name == "x").with_name("backup")
    for change in (
        lambda: path.chmod(0o600),
        lambda: path.chmod(0o600),
        lambda: [os.utime(each) for each in (path, path.parent)],
        lambda: os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns)),
        lambda: (os.link(path, backup), backup.unlink()),
        lambda: os.link(path, backup),
    ):
        next_tick()
        yield change()


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.zarr/c/1", "a.zarr.zip"])
def test_touch_chmod_and_backups_are_no_change(workspace, name):
    path, other = write(workspace.folder / "x", name, 100), write(workspace.folder / "y", name, 101)
    samples = open_source(workspace, path)
    expected = read_all(samples)
    for _ in harmless_changes(path):
        assert read_all(samples) == expected
    next_tick()
    shutil.copyfile(other, path)
    with pytest.raises(InputError, match=f"{path} was changed"):
        read_all(samples)


def test_a_touched_stream_goes_on_but_not_one_rewritten_before_its_turn(workspace):
    path = write(workspace.folder / "x", "a.jsonl", 100)
    later = shutil.copyfile(path, path.with_name("b.jsonl"))
    first, second = open_source(workspace, path.parent, streaming=True).shards
    for _ in harmless_changes(path):
        assert len(list(first.records())) == COUNT // 100
    later.write_text(later.read_text().replace("d", "e"))
    with pytest.raises(InputError, match=f"{later} was changed"):
        next(second.records())


def test_a_large_file_is_compared_in_part_with_one_warning(workspace, monkeypatch):
    monkeypatch.setattr(files, "_COMPARED_WHOLE_UP_TO", 5000)
    monkeypatch.setattr(files, "_has_warned", False)
    warnings = []
    monkeypatch.setattr(files._log, "warning", lambda _, path: warnings.append(path))
    samples = open_source(workspace, path := write(workspace.folder / "x", "a.npy", 100))
    expected = read_all(samples)
    for _ in range(2):
        os.utime(path)
        assert read_all(samples) == expected
        next_tick()
    assert warnings == [path]
    write(path.parent, "a.npy", 101)
    with pytest.raises(InputError, match=f"{path} was changed"):
        read_all(samples)


def test_a_few_lines_announce_any_number_of_sources(workspace, monkeypatch):
    lines = []
    monkeypatch.setattr(prepare._log, "info", lambda text, *names: lines.append(text % names))
    train = [workspace.write(f"{number}.txt", "text " * 99) for number in range(20)]
    open_corpus(workspace.recipe({"data": {"train": train}}))
    assert lines == [*(f"Tokenising {path}" for path in train[:5]), "Tokenising more sources"]


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (4, 10)}])
def test_a_chunk_that_zarr_left_out_is_no_change_until_it_is_written(workspace, layout):
    rows = np.zeros((6, 17), np.int32)
    rows[2, :5] = 7
    array = zarr.create_array(workspace.folder / "a.zarr", data=rows, chunks=(2, 5), **layout)
    samples = open_source(workspace, workspace.folder / "a.zarr")
    assert samples.store.read([(0, rows.size)])[0].ids.tolist() == rows.ravel().tolist()
    array[5, 16] = 1
    with pytest.raises(InputError, match=r"a\.zarr/.* was (changed|deleted)"):
        samples.store.read([(0, rows.size)])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["a.jsonl", "a.arrow", "a.parquet"])
def test_a_streamed_file_that_changes_is_named_before_a_new_record_is_given(
    workspace, monkeypatch, name, change
):
    monkeypatch.setattr(shards, "_CHARACTERS_PER_CHECK", 1000)
    path, other = write(workspace.folder / "x", name, 100), write(workspace.folder / "y", name, 101)
    (shard,) = open_source(workspace, path, streaming=True).shards
    given = [next(under_way := shard.records())]
    CHANGES[change](path, other)
    for records in (under_way, shard.records()):
        with pytest.raises(InputError, match=f"{path} was (changed|deleted)"):
            given.extend(records)
    assert {record.content["text"] for record in given} == {"d" * 100}


def test_a_streamed_dataset_in_a_folder_that_changes_is_named(workspace, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", workspace.folder / "hf")
    path = write(workspace.folder / "x", "a.jsonl", 100)
    source = {"path": f"hf:{path.parent}", "streaming": True}
    corpus = open_corpus(workspace.recipe({"data.train": source}))
    with closing(Feed(corpus, 0, Peers())) as feed:
        write(path.parent, "a.jsonl", 101)
        with pytest.raises(InputError, match=f"{path} was changed"):
            feed.consume(feed.draw(0, 8, []))


def test_a_blend_may_have_more_sources_than_files_can_be_open(workspace, monkeypatch):
    monkeypatch.setattr(shards, "_CHARACTERS_PER_CHECK", 10)
    train = []
    for number in range(90):
        path = workspace.write(f"{number}.jsonl", json_lines(f"{number} {n}" for n in range(30)))
        np.save(path.with_suffix(".npy"), np.arange(number, number + 99))
        kinds = [{"path": path}, {"path": path, "streaming": True}]
        train += [[*kinds, {"path": path.with_suffix(".npy")}][number % 3] | {"weight": 1}]
    data = {"train": train, "packing": True, "shuffle_buffer": 2}
    recipe = workspace.recipe({"data": data})

    def tokens():
        with closing(Feed(open_corpus(recipe), 0, Peers())) as feed:
            draw = feed.draw(0, 270, [])
            rows = zip(feed.consume(draw), read_rows(feed.parts, draw), strict=True)
            return [(streamed or read).tokens.tolist() for streamed, read in rows]

    expected, limits = tokens(), resource.getrlimit(resource.RLIMIT_NOFILE)
    files._recently_opened.clear()
    monkeypatch.setattr(files, "_MOST_OPEN_FILES", 8)  # this process has other files open too
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        assert tokens() == expected
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@given(st.lists(st.integers(0, 40), max_size=30).map(sorted), st.lists(st.integers(-1, 41)))
def test_a_search_in_a_file_finds_what_numpy_does(numbers, wanted):
    array = np.array(numbers, "<i8").repeat(100)
    stored = files.FileArray(lambda start, stop: array.tobytes()[start:stop], "<i8", len(array))
    for value in wanted:
        for side in ("left", "right"):
            assert stored.searchsorted(value, side) == array.searchsorted(value, side)
