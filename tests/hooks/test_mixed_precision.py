"""Training in bf16 and fp16: master weights and loss scaling."""

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2_DP2,
    Weights,
    read_tensors,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

SMALL = {"model.num_layers": 1, "train.micro_batch_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sixteen_bits_follow_fp32_in_any_layout(workspace, shared_workspace, dtype):
    expected = shared_workspace.reference()
    for layout in (ONE_RANK, (4, {"parallel": {"tp": 2, "pp": 2, "vpp": 2}})):
        outcomes = workspace.fit(
            {"hooks.mixed_precision.dtype": dtype}, layout=layout, hooks=[Weights()]
        )
        assert outcomes[0].column("loss") == pytest.approx(expected.column("loss"), rel=2e-3)
        assert outcomes[0].column("grad_norm") == pytest.approx(
            expected.column("grad_norm"), rel=2e-2
        )
        assert outcomes[0].column("loss_scale") == [65536] * 4 * (dtype == "fp16")
        masters = read_tensors(outcomes[0].checkpoint(), "weights/")
        rounded = {
            k: v.to({"bf16": torch.bfloat16, "fp16": torch.half}[dtype]).float()
            for k, v in masters.items()
        }
        assert same_weights(weights_at(4, outcomes), rounded)
        assert not same_weights(masters, rounded)


@pytest.mark.slow
def test_an_overflow_skips_the_update_and_lowers_the_scale(workspace):
    scaling = {"dtype": "fp16", "initial_loss_scale": 2**24, "hysteresis": 1}
    outcomes = workspace.fit(
        {"hooks.mixed_precision": scaling, "train.train_iters": 10}, layout=PP2_DP2
    )
    skipped, scales = outcomes[0].column("skipped"), outcomes[0].column("loss_scale")
    assert skipped[0]
    assert not all(skipped)
    assert scales == [2**24 / 2 ** sum(skipped[:step]) for step in range(10)]


NEAR_OVERFLOW = {
    "hooks.mixed_precision": {"dtype": "fp16", "initial_loss_scale": 2**22, "hysteresis": 1},
    "model.num_layers": 2,
    "train.train_iters": 6,
}


def test_a_larger_microbatch_overflows_sooner(workspace):
    """The limit that the guide states: a microbatch's partial sum is held in fp16."""
    small, large = (
        workspace.fit(NEAR_OVERFLOW, {"train.micro_batch_size": size})[0].column("skipped")
        for size in (1, 8)
    )
    assert 0 < small.index(False) < large.index(False)


@pytest.mark.slow
def test_near_overflow_a_resume_under_zero_3_keeps_the_scale_and_applies_no_overflow(workspace):
    (stopped,) = workspace.fit(NEAR_OVERFLOW, hooks=[Interrupt(at=2)])
    changes = {"run_dir": stopped.result.directory, "parallel.shard": "parameters"}
    outcome, _ = workspace.fit(NEAR_OVERFLOW, changes, layout=DP2)
    skipped = outcome.column("skipped")
    assert skipped[:2] == [True, True]
    assert not skipped[-1]
    assert outcome.column("loss_scale") == [2**22 / 2 ** sum(skipped[:n]) for n in range(6)]
    assert skipped == [norm is None for norm in outcome.column("grad_norm")]
    assert all(each.isfinite().all() for each in read_tensors(outcome.checkpoint()).values())


def test_an_edit_of_bf16_weights_outlives_the_next_update(workspace):
    class Edits(Hook):
        def on_train_start(self, event):
            event.run.parameters("*final_layernorm*")["decoder.final_layernorm.weight"].data.fill_(
                5
            )

    outcomes = workspace.fit(SMALL, {"hooks.mixed_precision": True}, hooks=[Edits(), Weights()])
    assert weights_at(4, outcomes)["decoder.final_layernorm.weight"].tolist() == pytest.approx(
        [5] * 32, abs=0.04
    )
