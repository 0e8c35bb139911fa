"""The index and its lookup: damage, hostile contents, and what a save refuses."""

import functools
import json
import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support import in_one_launch, on_ranks

from megatron_bridge import Hook, SaveError
from megatron_bridge.checkpoint import files, index, writing
from megatron_bridge.checkpoint.chunks import covers_once
from megatron_bridge.checkpoint.index import read_index, verify
from megatron_bridge.checkpoint.lookup import LOOKUP, write_lookup
from megatron_bridge.checkpoint.manifest import Damaged, read_manifest, write_manifest
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.checkpoint.writing import write_checkpoint
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.testing import Interrupt

WHOLE = torch.arange(36.0).view(18, 2)
STORED_RUN = Path(__file__).parents[1] / "fixtures/format-1/megatron-core-0.16.1"


def elements(start, stop, values=WHOLE):
    return replace(Span.of_tensor("w", values), values=values.view(-1)[start:stop], start=start)


def rows():
    return [elements(at, at + 2) for at in range(0, 36, 2)]


@pytest.fixture
def manifest():
    return read_manifest(STORED_RUN / "checkpoints/step_00000003")


@pytest.fixture
def path(tmp_path, manifest, monkeypatch):
    """A checkpoint with a lookup of three levels."""
    monkeypatch.setattr(index, "_SMALL_INDEX", 0)
    write_checkpoint(tmp_path / "step", rows(), manifest, None)
    return tmp_path / "step"


def load(path):
    return StoredTensors(path, read_manifest(path)).whole("w")


def inspect(path):
    verify(path, read_index(path, read_manifest(path)))


def replace_index(path, content):
    (path / "index.json").write_bytes(content)
    checksum = {"index_crc32": zlib.crc32(content)}
    write_manifest(path, read_manifest(path).model_copy(update=checksum))


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(1, 2)] * 2), max_size=4))
def test_a_cover_is_exact_only_if_it_counts_each_element_once(boxes):
    counts = np.zeros((4, 4))
    for row, column, height, width in boxes:
        counts[row : row + height, column : column + width] += 1
    boxes = [(box[:2], box[2:]) for box in boxes]
    gaps = [(tuple(place), (1, 1)) for place in np.argwhere(counts == 0).tolist()]
    assert covers_once((4, 4), boxes + gaps) == (counts.max() <= 1)
    assert not covers_once((4, 4), [*boxes, *gaps[1:], ((3, 4), (1, 1))])


@pytest.mark.parametrize("name", ["index.json", LOOKUP])
def test_any_changed_byte_is_damage_even_where_no_rank_would_read(path, name):
    content, manifest = (path / name).read_bytes(), read_manifest(path)
    flipped = [
        content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content))
    ]
    for damaged in [*flipped, b"", content[:-1], content + b"\n"]:
        (path / name).write_bytes(damaged)
        with pytest.raises(Damaged, match=name):
            StoredTensors(path, manifest)
        with pytest.raises(Damaged, match=name):
            read_index(path, manifest)


@pytest.mark.parametrize("name", ["index.json", LOOKUP])
def test_a_rank_checks_what_it_reads_of_the_index(path, name):
    stored = StoredTensors(path, read_manifest(path))
    content = bytearray((path / name).read_bytes())
    content[-8] ^= 1
    (path / name).write_bytes(content)
    with pytest.raises(Damaged, match=f"{name} fails its checksum"):
        stored.fill([elements(34, 36, torch.zeros(18, 2))])


def test_the_index_alone_is_enough_and_overrules_the_lookup_of_another(path):
    replace_index(path, json.dumps(json.loads((path / "index.json").read_text())).encode())
    assert torch.equal(load(path), WHOLE)
    inspect(path)
    (path / LOOKUP).unlink()
    assert torch.equal(load(path), WHOLE)


def test_a_lookup_that_disagrees_with_its_index_is_found(path):
    stored = read_index(path, read_manifest(path))
    write_lookup(
        path, {"w": replace(stored["w"], dtype="int32")}, (path / "index.json").read_bytes()
    )
    with pytest.raises(Damaged, match="disagrees"):
        inspect(path)


HUGE = 1 << 50
HOSTILE = {
    "a huge length": ({}, {"length": HUGE}),
    "a huge start": ({}, {"start": 1 << 70}),
    "a negative start": ({}, {"start": -1}),
    "a negative length": ({}, {"length": -144}),
    "a length that is not the shape's": ({}, {"length": 143}),
    "a huge tensor": ({"shape": [HUGE, 2]}, {}),
    "a huge tensor in a huge chunk": ({"shape": [HUGE]}, {"shape": [HUGE], "offset": [0]}),
    "a huge chunk with room for it": (
        {"shape": [HUGE]},
        {"shape": [HUGE], "offset": [0], "length": 4 * HUGE},
    ),
    "a thousand axes": ({"shape": [1] * 1000}, {"shape": [1] * 1000, "offset": [0] * 1000}),
    "another number of axes": ({}, {"offset": [0]}),
    "a chunk outside the tensor": ({}, {"offset": [1, 0]}),
    "an empty chunk": ({}, {"shape": [0, 2], "length": 0}),
    "a file outside the folder": ({}, {"file": "../rank_00000.bin"}),
    "a long name": ({}, {"file": f"rank_{'0' * 300}.bin"}),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_index_is_damage(path, case):
    def index_with(tensor_changes, chunk_changes):
        chunk = {"offset": [0, 0], "shape": [18, 2], "file": "rank_00000.bin", "start": 0}
        chunk |= {"length": 144, "crc32": zlib.crc32(WHOLE.numpy())} | chunk_changes
        tensor = {"dtype": "float32", "shape": [18, 2], "chunks": [chunk]} | tensor_changes
        return json.dumps({"w": tensor}).encode()

    replace_index(path, index_with({}, {}))
    assert torch.equal(load(path), WHOLE)
    replace_index(path, index_with(*HOSTILE[case]))
    for read in (load, inspect):
        with pytest.raises(Damaged):
            read(path)


def test_deep_json_an_overlap_that_hides_a_gap_and_a_pipe_are_damage(path):
    stored = json.loads((path / "index.json").read_text())
    stored["w"]["chunks"][1] = stored["w"]["chunks"][0]
    for content in [b'{"w":' * 100_000, b"[" * 100_000, json.dumps(stored).encode()]:
        replace_index(path, content)
        with pytest.raises(Damaged):
            StoredTensors(path, read_manifest(path)).fill([elements(0, 36, torch.zeros(18, 2))])
        with pytest.raises(Damaged):
            inspect(path)
    (path / "index.json").unlink()
    os.mkfifo(path / "index.json")
    with pytest.raises(Damaged, match="not a file"):
        load(path)


def test_a_long_range_is_checked_in_blocks_before_it_is_held(path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 100)
    (path / LOOKUP).unlink()
    assert torch.equal(load(path), WHOLE)
    lengths, read = [], files.StoredFile.read_unchecked
    monkeypatch.setattr(
        files.StoredFile, "read_unchecked", lambda *each: lengths.append(each[2]) or read(*each)
    )
    os.truncate(path / "index.json", 10_000)
    with pytest.raises(Damaged, match="fails its checksum"):
        load(path)
    assert max(lengths) == 100


@pytest.mark.parametrize("ranges", [[(0, 30)], [(0, 20), (18, 36)], [(0, 20), (18, 34)]])
def test_a_save_with_a_gap_or_an_overlap_is_not_committed(tmp_path, manifest, ranges):
    with pytest.raises(SaveError, match="pieces of w do not cover it exactly once"):
        write_checkpoint(tmp_path / "step", [elements(*each) for each in ranges], manifest, None)
    assert not (tmp_path / "step").exists()


def test_a_save_writes_through_no_link(tmp_path, manifest, monkeypatch):
    monkeypatch.setattr(index, "_SMALL_INDEX", 0)
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    (tmp_path / "a.partial").mkdir()
    for name in ("rank_00000.bin", "index.json", LOOKUP):
        (tmp_path / "a.partial" / name).symlink_to(outside / "file")
    write_checkpoint(tmp_path / "a", rows(), manifest, None)
    assert torch.equal(load(tmp_path / "a"), WHOLE)
    (tmp_path / "b.partial").symlink_to(outside)
    with pytest.raises(SaveError, match="is a symbolic link"):
        write_checkpoint(tmp_path / "b", rows(), manifest, None)
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("file", "mine")]


def save_with_failing_checks(recipe, manifest, placement):
    def outcome(name, failing_rank, failing_call, error):
        calls = []

        def check_folder():
            calls.append(None)
            if (placement.rank, len(calls)) == (failing_rank, failing_call):
                raise error

        spans = rows()[placement.rank :: 2]
        with pytest.raises(SaveError) as caught:
            write_checkpoint(recipe.run_dir / name, spans, manifest, group, check_folder)
        return str(caught.value)[:6], repr(caught.value.__cause__)

    with connect(recipe, placement) as world:
        group = world.background_group
        outcomes = [
            outcome("a", 1, 1, LookupError("not ours")),
            outcome("b", 0, 2, LookupError("not ours")),
            outcome("c", 1, 1, type("Unpicklable", (Exception,), {})("odd")),
        ]
        dist.barrier(group)
    return outcomes


def test_a_failed_check_of_the_folder_fails_the_save_on_all_ranks(workspace, manifest):
    recipe = workspace.recipe()
    first, second = on_ranks(functools.partial(save_with_failing_checks, recipe, manifest), 2)
    not_ours, odd = "LookupError('not ours')", "RuntimeError('odd')"
    assert first == second == [("rank 1", not_ours), ("rank 0", not_ours), ("rank 1", odd)]
    assert sorted(map(os.fspath, recipe.run_dir.glob("*/*"))) == [
        f"{recipe.run_dir}/{name}.partial/rank_0000{rank}.bin"
        for name, rank in [("a", 0), ("b", 0), ("b", 1), ("c", 0)]
    ]


class SmallChunks(Hook):
    def on_train_start(self, event):
        writing._LARGEST_CHUNK = 256


@pytest.mark.slow
def test_a_run_resumes_through_the_lookup_in_its_layout_and_in_another(workspace):
    recipe = workspace.recipe(sharded := {"parallel.shard": "parameters"})
    jobs = {step: (recipe, [SmallChunks(), Interrupt(at=step)]) for step in (1, 2)}
    outcomes = in_one_launch({"unbroken": (workspace.recipe(sharded), [])} | jobs, 2)[0]
    assert all((outcomes[step].checkpoint() / LOOKUP).exists() for step in jobs)
    unbroken, (resumed,) = outcomes["unbroken"], workspace.fit({"run_dir": recipe.run_dir})
    assert resumed.history[:2] == unbroken.history[:2]
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)
