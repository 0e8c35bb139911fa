"""What `parallel` and `model.moe` refuse, and how rows are shared among context ranks."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_bridge import RecipeError
from megatron_bridge.engine.distributed.context_parallel import local_ranges
from megatron_bridge.engine.model.layers.core_attention import attention_segments
from megatron_bridge.planning.plan import check_apart_from_data

MOE = {"model.moe.num_experts": 4}


@pytest.mark.parametrize(
    ("changes", "ranks", "message"),
    [
        ({"parallel.cp": 2}, 3, "tp 1 x pp 1 x cp 2 needs a multiple of 2 ranks"),
        ({"parallel.cp": 4, "model.seq_length": 20}, 4, "two slices each. Use a multiple of 8"),
        (
            {"parallel.tp": 2, "parallel.sequence_parallel": True, "model.seq_length": 15},
            2,
            "for sequence_parallel. Use a multiple of 2",
        ),
        ({"parallel.shard": "parameters", "parallel.pp": 2}, 2, "does not go with a pipeline"),
        ({"parallel.shard": "gradients", "parallel.overlap_grad_reduce": False}, 1, "always"),
        ({"parallel.shard": "none", "parallel.overlap_param_gather": True}, 1, "gathers no"),
        ({"parallel.shard": "parameters", "numeric_checks.replica_hash_every": 1}, 1, "replicas"),
        ({"parallel.pp": 2, "parallel.layers_per_chunk": [0, 4]}, 2, "only the last may be 0"),
        ({"parallel.pp": 2, "parallel.layers_per_chunk": [2, 1]}, 2, "adds up to 3"),
        ({"parallel.ep": 2}, 2, "has no experts"),
        (MOE | {"parallel.ep": 2}, 1, "ep 2 needs a multiple of 2 ranks"),
        (MOE | {"parallel.ep": 3, "train.global_batch_size": 6}, 3, "4 does not divide"),
        (MOE | {"parallel.tp": 2}, 2, "need parallel.sequence_parallel=true"),
        (MOE | {"model.family": "gpt"}, 1, "for the llama family"),
        (MOE | {"model.moe.router_topk": 5}, 1, "above num_experts"),
        (MOE | {"parallel.ep": 2, "hooks.mixed_precision.dtype": "fp16"}, 2, "Use bf16"),
        (MOE | {"hooks.export.format": "megatron"}, 1, "cannot be exported for Megatron"),
        ({"parallel.shard": "gradients", "hooks.stragglers": {}}, 2, "none stands out"),
        (
            {"parallel.shard": "parameters", "hooks.fault_injection": {"kind": "nan", "step": 1}},
            2,
            "whole parameters",
        ),
        (
            {
                "model.family": "esm2",
                "model.num_query_groups": 4,
                "loss.terms": {"distillation": {"teacher": "a/b"}},
            },
            1,
            "across padding",
        ),
        ({"model.family": "torch.nn:Identity", "parallel.cp": 2}, 2, "built-in families"),
    ],
)
def test_refusals_say_what_to_change(workspace, changes, ranks, message):
    with pytest.raises(RecipeError, match=message):
        check_apart_from_data(workspace.recipe(changes), ranks)


@given(st.sampled_from([2, 3, 4]), st.sets(st.integers(1, 23)), st.booleans())
def test_each_query_sees_its_document_once_and_ranks_work_alike(ranks, cuts, causal):
    bounds = [0, *sorted(cuts), 24]
    lengths = [stop - start for start, stop in itertools.pairwise(bounds)]
    seen, work = {}, set()
    for rank in range(ranks):
        mine = local_ranges(24, SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: ranks))
        work.add(sum(itertools.chain(*mine)))
        positions = itertools.chain(*mine)
        for sight in attention_segments([[*lengths, 0]], mine, causal):
            for later in reversed(range(sight.queries)):
                seen[next(positions)] = sight.keys[: len(sight.keys) - later * causal]
    assert len(work) == 1
    assert seen == {
        at: range(start, at + 1 if causal else stop)
        for start, stop in itertools.pairwise(bounds)
        for at in range(start, stop)
    }
