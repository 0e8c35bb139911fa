"""The checkpoint format: resharding, detection of damage, and hooks' state."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import read_tensors

from megatron_bridge import InputError
from megatron_bridge.checkpoint import hook_state, index, writing
from megatron_bridge.checkpoint.index import read_index, verify
from megatron_bridge.checkpoint.manifest import (
    Damaged,
    read_manifest,
    write_manifest,
)
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.engine.distributed.shards import describe
from megatron_bridge.engine.distributed.spans import Span, boxes

CPU = torch.device("cpu")


@given(shape=st.lists(st.integers(1, 4), max_size=4), data=st.data())
def test_boxes_cover_a_flat_range_in_order(shape, data):
    size = math.prod(shape)
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    whole, covered = torch.arange(size).view(shape), []
    found = list(boxes(tuple(shape), start, stop))
    for offset, lengths in found:
        box = tuple(slice(o, o + n) for o, n in zip(offset, lengths, strict=True))
        covered += whole[box].flatten().tolist()
    assert covered == list(range(start, stop))
    assert len(found) <= max(1, 2 * len(shape) - 1)


@pytest.fixture(scope="module")
def manifest(shared_workspace):
    return read_manifest(shared_workspace.fit({"train.train_iters": 1})[0].checkpoint())


def cut(whole, kind, tp, cuts):
    """The spans that the ranks of a layout hold of `whole`, cut as Megatron cuts it."""
    padded = torch.cat([whole, torch.zeros(12, whole.size(1))]) if kind == "vocabulary" else whole
    axis, stride = int(kind == "row"), 2 if kind == "gated" else 1
    for rank in range(tp):
        local = torch.cat([part.chunk(tp, axis)[rank] for part in padded.chunk(stride, axis)], axis)
        parameter = torch.nn.Parameter(local.contiguous())
        vars(parameter).update(
            tensor_model_parallel=True, partition_dim=axis, partition_stride=stride
        )
        ranks = SimpleNamespace(tp_rank=rank, tp_size=tp)
        shard = describe("w", parameter, ranks, len(whole) if kind == "vocabulary" else None)
        ends = sorted(int(share * local.numel()) for share in cuts)
        for start, stop in zip([0, *ends], [*ends, local.numel()], strict=True):
            yield Span.of_shard("w", shard, parameter.view(-1)[start:stop], start)


layouts = st.tuples(st.sampled_from([1, 2, 3, 6]), st.lists(st.floats(0, 1), max_size=4))


@given(
    kind=st.sampled_from(["column", "row", "gated", "vocabulary"]),
    written=layouts,
    read=layouts,
    largest_chunk=st.sampled_from([8, 100, 10_000]),
    small_index=st.sampled_from([0, 1 << 30]),
)
def test_what_one_layout_writes_any_other_reads(
    tmp_path_factory, manifest, kind, written, read, largest_chunk, small_index
):
    whole, path = torch.arange(1.0, 73).view(12, 6), tmp_path_factory.mktemp("store") / "step"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "_LARGEST_CHUNK", largest_chunk)
        patch.setattr(index, "_SMALL_INDEX", small_index)
        writing.write_checkpoint(path, cut(whole, kind, *written), manifest, group=None)
    assert torch.equal(read_tensors(path)["w"], whole)
    assert (path / "lookup.jsonl").exists() == (small_index == 0)
    verify(path, read_index(path, read_manifest(path)))
    spans = list(cut(torch.zeros_like(whole), kind, *read))
    StoredTensors(path, read_manifest(path)).fill(spans)
    for span, expected in zip(spans, cut(whole, kind, *read), strict=True):
        assert torch.equal(span.values, expected.values)


def test_a_missing_chunk_is_damage(tmp_path, manifest):
    path = tmp_path / "step"
    writing.write_checkpoint(path, cut(torch.ones(12, 6), "column", 2, []), manifest, group=None)
    stored = StoredTensors(path, read_manifest(path))
    verify(path, stored.index)
    stored.index["w"].chunks.pop()
    with pytest.raises(Damaged, match="part of w is missing"):
        stored.whole("w")
    with pytest.raises(Damaged, match="part of w is missing"):
        verify(path, stored.index)


def test_a_later_format_asks_for_an_upgrade_and_is_not_taken_for_damage(tmp_path, manifest):
    write_manifest(tmp_path, manifest.model_copy(update={"format": 2}))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        read_manifest(tmp_path)


@pytest.mark.parametrize("content", [b"", b"[]", b"null", b"{}", b"\xff", b'{"crc32": 0}'])
def test_nonsense_in_a_manifest_or_an_index_is_damage(tmp_path, manifest, content):
    (tmp_path / "manifest.json").write_bytes(content)
    (tmp_path / "index.json").write_bytes(content + b" ")
    with pytest.raises(Damaged):
        read_manifest(tmp_path)
    with pytest.raises(Damaged):
        read_index(tmp_path, manifest)


keys = st.one_of(
    st.sampled_from(["a", "$float", "$tensor", ""]), st.integers(), st.tuples(st.integers())
)
tensors = st.builds(
    lambda shape, dtype: torch.arange(math.prod(shape)).view(shape).to(dtype),
    st.sampled_from([(), (0,), (3,), (2, 2)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
states = st.recursive(
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), tensors),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(st.dictionaries(keys, states))
def test_a_hooks_state_comes_back_as_it_was(tmp_path_factory, manifest, state):
    path = tmp_path_factory.mktemp("store") / "step"
    encoded, taken_out = hook_state.encode("mine", state, CPU)
    json.dumps(encoded, allow_nan=False)
    spans = [Span.of_tensor(key, tensor) for key, tensor in taken_out.items()]
    writing.write_checkpoint(
        path, spans, manifest.model_copy(update={"hooks": {"mine": encoded}}), group=None
    )
    stored = read_manifest(path)
    assert repr(
        hook_state.decode(stored.hooks["mine"], StoredTensors(path, stored).whole, CPU)
    ) == repr(state)
