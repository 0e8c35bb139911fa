"""Keeps the edges of Megatron-FSDP's shards between the rows of a parameter.

FSDP views a rank's slice of a parameter as whole rows. It cuts a bucket only at multiples of a
chunk size, and aligns to those the parameters that fill a chunk. Smaller ones, such as LoRA's, it
puts end to end, so that an edge may fall inside a row.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as buffers

_megatrons_index = buffers.build_data_parallel_buffer_index


def whole_rows_in_shards() -> AbstractContextManager[Any]:
    """Build FSDP inside it."""
    return patch.object(buffers, "build_data_parallel_buffer_index", bucket_index)


def bucket_index(
    shapes: Sequence[torch.Size],
    rank: int,
    ranks: int,
    is_data_distributed: bool,
    ddp_config: Any,
    bucket_id: int = 0,
    chunk_size_factor: int = 1,
) -> tuple[dict[int, Any], Any, Any]:
    """Megatron's layout of a bucket, with each small parameter that it would cut moved behind."""
    chunk = chunk_size_factor
    items, bucket, _ = _megatrons_index(
        shapes, rank, ranks, is_data_distributed, ddp_config, bucket_id, chunk
    )
    end = max((item.global_data_index + item.size for item in items.values()), default=0)
    for key, item in items.items():
        if _has_cut_row(item, item.global_data_index, chunk):
            start = _round_up(end, chunk) if _has_cut_row(item, end, chunk) else end
            items[key], end = item._replace(global_data_index=start), start + item.size
    size = max(bucket.size, _round_up(end, ranks * chunk))
    bucket = bucket._replace(size=size, items=list(items.values()))
    shard = buffers._get_dp_buffer_shard_bucket_index(bucket, is_data_distributed, ranks, rank)
    return items, bucket, shard


def _has_cut_row(item: Any, start: int, chunk: int) -> bool:
    """The first edge tells: a parameter that spans several has rows that divide the chunk."""
    before_edge: int = -start % chunk
    return bool(before_edge < item.size and before_edge % item.shape[1:].numel())


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
