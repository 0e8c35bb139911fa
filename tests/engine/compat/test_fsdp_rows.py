"""No edge of an FSDP shard cuts a row, whatever the parameters' sizes and the number of ranks."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.distributed import DistributedDataParallelConfig
from support import assert_same_metrics

from megatron_bridge.engine.compat.fsdp_rows import bucket_index

pytestmark = pytest.mark.engine

SHAPES = st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=2).map(torch.Size), min_size=1)


@given(SHAPES, st.integers(2, 9))
def test_shards_hold_whole_rows_and_parameters_do_not_overlap(shapes, ranks):
    shapes.sort(key=lambda shape: -shape[1:].numel())
    chunk = shapes[0][1:].numel()
    for shape in shapes:  # as Megatron does, it ignores the rows of a parameter below a chunk
        if shape.numel() >= chunk:
            chunk = math.lcm(chunk, shape[1:].numel())
    config = DistributedDataParallelConfig(data_parallel_sharding_strategy="optim_grads_params")
    items, bucket, shard = bucket_index(shapes, 0, ranks, True, config, chunk_size_factor=chunk)

    assert [items[key].shape for key in range(len(shapes))] == shapes
    assert shard.size * ranks == bucket.size
    spans = sorted((i.global_data_index, i.global_data_index + i.size) for i in items.values())
    assert list(itertools.chain(*spans, [bucket.size])) == sorted(sum(spans, (bucket.size,)))
    for item, edge in itertools.product(items.values(), range(0, bucket.size, shard.size)):
        if 0 < (before := edge - item.global_data_index) < item.size:
            assert before % item.shape[1:].numel() == 0


@pytest.mark.slow
def test_small_adapters_train_under_zero_3(workspace):
    changes = {"hooks.lora.rank": 2, "model.num_layers": 1, "model.ffn_hidden_size": 88}
    changes["numeric_checks.num_zeros"] = True
    outcome, *_ = workspace.fit(changes, layout=(4, {"parallel.shard": "parameters"}))
    assert_same_metrics(outcome, workspace.fit(changes)[0])
