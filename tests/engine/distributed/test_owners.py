"""Properties of the division of matrices among ranks, and of the cutting of fused parameters."""

import random

import torch

from megatron_bridge.core.matrices import FusedLayout, Matrix
from megatron_bridge.core.run import Ranks
from megatron_bridge.engine.distributed.owners import choose_owners, fill_buckets
from megatron_bridge.engine.distributed.shards import describe
from megatron_bridge.engine.distributed.spans import Span


def test_a_rank_has_at_most_its_share_and_one_matrix_and_a_bucket_is_bounded():
    for seed in range(200):
        draw = random.Random(seed)
        stage_count = draw.randint(1, 3)
        stages = [rank % stage_count for rank in range(stage_count * draw.randint(1, 9))]
        sides = [draw.randint(1, 60) for _ in range(3)]
        matrices = [
            Matrix(str(n), tuple(draw.choices(sides, k=2))) for n in range(draw.randint(1, 60))
        ]
        sizes = {each: sum(n * n for n in each.shape) for each in matrices}
        holders = {each: draw.randrange(len(stages)) // draw.choice([1, 99]) for each in matrices}
        owners = choose_owners(holders, sizes, stages)
        assert all(stages[owners[each]] == stages[holders[each]] for each in matrices)
        for rank, stage in enumerate(stages):
            in_stage = [sizes[each] for each in matrices if stages[holders[each]] == stage]
            own = sum(sizes[each] for each in matrices if owners[each] == rank)
            assert own <= sum(in_stage) / stages.count(stage) + max(in_stage, default=0)
        for owner, buckets in fill_buckets(owners, 1000).items():
            assert {m for bucket in buckets for m in bucket} == {
                m for m in owners if owners[m] == owner
            }
            assert all(len(each) == 1 or sum(m.size for m in each) <= 1000 for each in buckets)


def test_matrices_stay_where_they_are_if_that_is_fair():
    holders = {Matrix(str(n), (8, 8)): n % 4 for n in range(12)}
    assert choose_owners(holders, dict.fromkeys(holders, 1), [0] * 4) == holders


def test_any_slices_of_a_fused_parameter_make_up_its_matrices():
    for seed in range(100):
        draw = random.Random(seed)
        tp, head, per_group = draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, 3)
        groups, is_qkv = tp * draw.randint(1, 2), draw.random() < 0.5
        rows = groups * (per_group + 2) * head if is_qkv else 2 * tp * head
        whole = torch.randn(rows, 5)
        name = f"decoder.layers.0.x.linear_{'qkv' if is_qkv else 'fc1'}.weight"
        matrices = FusedLayout(groups * per_group, groups, head, True).split(name, (rows, 5))
        found = {each: torch.zeros(each.shape) for each in matrices}
        for rank in range(tp):
            stride = 1 if is_qkv else 2
            local = torch.nn.Parameter(torch.cat(whole.chunk(stride * tp)[rank::tp]))
            vars(local).update(tensor_model_parallel=True, partition_dim=0, partition_stride=stride)
            places = dict.fromkeys(Ranks.__dataclass_fields__, 0) | {"tp_rank": rank, "tp_size": tp}
            shard, cut = (
                describe(name, local, Ranks(**places), None),
                draw.randint(0, local.numel()),
            )
            for start, values in (0, local.view(-1)[:cut]), (cut, local.view(-1)[cut:]):
                for matrix in matrices:
                    for piece in Span.of_matrix("", matrix, shard, values, start).pieces():
                        (row, column), (height, width) = piece.offset, piece.view.shape
                        found[matrix][row : row + height, column : column + width] += piece.view
        expected = whole.chunk(2)
        if is_qkv:
            parts = whole.view(groups, -1, 5).split([per_group * head, head, head], dim=1)
            expected = [each.flatten(0, 1) for each in parts]
        for values, wanted in zip(found.values(), expected, strict=True):
            assert torch.equal(values, wanted)
