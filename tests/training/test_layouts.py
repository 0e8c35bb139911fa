"""Any layout, same run."""

import functools

import pytest
from support import DP2, PP2, PP2_VPP2, TP2, Weights, prose, same_weights, weights_at

from megatron_bridge.testing import EventRecorder

pytestmark = [pytest.mark.engine, pytest.mark.slow]

QUICK = pytest.mark.quick
ALL_FOUR = (8, {"parallel.tp": 2, "parallel.pp": 2, "parallel.vpp": 2})
MODELS = {
    "llama": {},
    "gpt": {"model.family": "gpt", "model.num_query_groups": 4, "model.tie_embeddings": False},
}
CHECKED = ("loss", "grad_norm", "lr", "val/loss", "params_norm")


@pytest.fixture(scope="module")
def train(shared_workspace):
    common = {
        "train.train_iters": 20,
        "train.global_batch_size": 16,
        "train.micro_batch_size": 4,
        "scheduler.lr_warmup_iters": 3,
        "optimizer.groups": [{"match": "decoder.layers.2.*", "lr_mult": 0.5}],
        "data.valid": shared_workspace.write("valid.txt", prose(20_370)[20_000:]),
        "hooks.evaluation.every": 10,
        "numeric_checks": {"params_norm": True, "replica_hash_every": 10},
    }

    def train(family, layout, changes):
        hooks = [Weights(every=20), EventRecorder()]
        return shared_workspace.fit(common, MODELS[family], changes, layout=layout, hooks=hooks)

    return train


@pytest.fixture(scope="module")
def reference(train):
    return functools.cache(lambda family: train(family, (1, {}), {}))


def assert_same_run(outcomes, expected):
    assert same_weights(weights_at(0, outcomes), weights_at(0, expected))
    for name in CHECKED:
        assert outcomes[0].column(name) == pytest.approx(expected[0].column(name), rel=1e-4), name
    for outcome in outcomes:
        recorder, original = outcome.hooks[-1], expected[0].hooks[-1]
        assert recorder.values("StepStart", "sample_ids") == original.values(
            "StepStart", "sample_ids"
        )
        assert recorder.values("MetricsReady", "metrics") == outcomes[0].metrics


@pytest.mark.quick
def test_the_reference_learns_with_clipping_active(reference):
    (outcome,) = reference("llama")
    assert len(outcome.metrics) == 20
    assert outcome.column("loss")[-1] < outcome.column("loss")[0] - 1
    assert len(outcome.column("val/loss")) == 2
    assert max(outcome.column("grad_norm")) > 1


@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        pytest.param("llama", DP2, {"train.micro_batch_size": 2}, id="dp2", marks=QUICK),
        pytest.param("llama", DP2, {"parallel.overlap_grad_reduce": False}, id="dp2-no-overlap"),
        pytest.param("llama", TP2, {"train.micro_batch_size": 8}, id="tp2", marks=QUICK),
        pytest.param("llama", PP2, {}, id="pp2"),
        pytest.param("llama", PP2_VPP2, {}, id="pp2-vpp2", marks=QUICK),
        pytest.param("llama", PP2_VPP2, {"parallel.layers_per_chunk": [2, 1, 1, 0]}, id="uneven"),
        pytest.param("llama", ALL_FOUR, {}, id="dp2-tp2-pp2-vpp2"),
        pytest.param("llama", (4, {"parallel.pp": 4}), {"train.micro_batch_size": 8}, id="pp4"),
        pytest.param("llama", DP2, {"model.recompute_granularity": "full"}, id="dp2-recompute"),
        pytest.param("gpt", TP2, {"model.recompute_granularity": "selective"}, id="gpt-tp2"),
        pytest.param("gpt", PP2_VPP2, {"model.recompute_granularity": "full"}, id="gpt-pp2-vpp2"),
        pytest.param("gpt", (4, {"parallel.tp": 4}), {"train.micro_batch_size": 16}, id="gpt-tp4"),
    ],
)
def test_twenty_steps_match_one_rank(train, reference, family, layout, changes):
    assert_same_run(train(family, layout, changes), reference(family))


def test_interleaving_takes_any_count_of_microbatches(train):
    growing = {"train.global_batch_size": {0: 2, 4: 3, 10: 5, 20: 7}, "train.micro_batch_size": 1}
    short = {"train.train_iters": 8, **growing}
    assert_same_run(train("llama", PP2_VPP2, short), train("llama", (1, {}), short))


@pytest.mark.gpu
def test_cuda_matches_the_cpu(train, reference):
    assert_same_run(train("llama", (1, {}), {"device": "cuda"}), reference("llama"))


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("layout", [DP2, TP2, PP2, PP2_VPP2])
def test_nccl_matches_the_cpu(train, reference, layout):
    assert_same_run(train("llama", layout, {"device": "cuda"}), reference("llama"))
