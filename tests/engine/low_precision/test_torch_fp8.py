"""Runs with `backend: torch`, against emulated current scaling."""

import shutil

import pytest
import torch
from support import DP2, Probe, fit, read_tensors, same_weights

from megatron_bridge import Hook, InputError
from megatron_bridge.engine.low_precision import torch_backend
from megatron_bridge.testing import Interrupt

pytestmark = [pytest.mark.engine, pytest.mark.slow]

SMALL = {"model.num_layers": 2, "model.ffn_hidden_size": 40}
TORCH = SMALL | {"hooks.mixed_precision": {"fp8": "hybrid", "backend": "torch"}}
EMULATED = SMALL | {
    "hooks.mixed_precision": {"fp8": "hybrid", "fp8_recipe": "current", "backend": "emulated"}
}
FP32 = {"hooks.mixed_precision.dtype": "fp32"}
LINEARS, MICROBATCHES = 8, 4


def continued(workspace, outcome, *settings):
    recipe = workspace.recipe(*settings)
    shutil.copytree(outcome.result.directory, recipe.run_dir)
    return fit(recipe)[0]


def same_checkpoints(left, right):
    return same_weights(read_tensors(left.checkpoint()), read_tensors(right.checkpoint()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_resumes_bit_for_bit_and_trades_checkpoints_with_emulation(workspace, device):
    if reason := torch_backend.why_unavailable(torch.device(device)):
        pytest.skip(reason)
    here = {"device": device, "deterministic": True}
    (whole,) = workspace.fit(TORCH, here)
    (ours,) = workspace.fit(TORCH, here, hooks=[Interrupt(at=2)])
    (theirs,) = workspace.fit(EMULATED, here, hooks=[Interrupt(at=2)])
    assert same_checkpoints(continued(workspace, ours, TORCH, here), whole)
    for half, other in (ours, EMULATED), (theirs, TORCH):
        moved = continued(workspace, half, other, here)
        assert moved.column("loss") == pytest.approx(whole.column("loss"), rel=1e-3)
        assert moved.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=0.02)


@pytest.mark.parametrize(
    "layout",
    [
        (2, {"parallel.tp": 2, "parallel.sequence_parallel": False}),
        (2, {"parallel.tp": 2, "parallel.sequence_parallel": True}),
        (2, {"parallel.shard": "parameters", "model.recompute_granularity": "full"}),
        (2, {"model.moe": {"num_experts": 32, "router_topk": 1}}),  # some get no tokens
    ],
    ids=["tp", "sequence", "fsdp", "experts"],
)
def test_a_step_is_the_emulated_one_in_any_layout(workspace, layout):
    class Norms(Probe):
        def on_gradients_ready(self, event):
            self._seen = list(event.norms().values())

    def norms(*settings):
        outcomes = workspace.fit(
            *settings, {"train.train_iters": 1}, layout=layout, hooks=[Norms()]
        )
        return torch.tensor(outcomes[0].seen)

    ours, emulated, unquantised = norms(TORCH, FP32), norms(EMULATED, FP32), norms(SMALL)
    assert 10 * (ours - emulated).norm() < (unquantised - emulated).norm()


class CountsCasts(Probe):
    """Of weights, in each step."""

    def on_train_start(self, event):
        self._original = original = torch_backend.ScaledMatmul.cast

        def counting(product, operand, *args, **kwargs):
            self._seen[-1] += operand == "weight"
            return original(product, operand, *args, **kwargs)

        torch_backend.ScaledMatmul.cast = counting

    def on_step_start(self, event):
        self._seen.append(0)

    def on_train_end(self, event):
        torch_backend.ScaledMatmul.cast, self._original = self._original, None


@pytest.mark.parametrize(("shard", "casts"), [("optimizer", 1), ("parameters", 2 * MICROBATCHES)])
def test_a_weight_is_cast_once_a_step_unless_it_is_sharded(workspace, shard, casts):
    (outcome,) = workspace.fit(TORCH, {"parallel.shard": shard}, hooks=[CountsCasts()])
    assert outcome.seen == [LINEARS * casts] * 4


def test_weight_gradients_go_straight_into_the_buffers(workspace):
    class Looks(Probe):
        def on_backward_end(self, event):
            weights = event.run.parameters("*.linear_*.weight").values()
            self._seen += [weight.grad_added_to_main_grad for weight in weights]

    (outcome,) = workspace.fit(TORCH, {"train.train_iters": 1}, hooks=[Looks()])
    assert outcome.seen == [True] * LINEARS * MICROBATCHES


class EditsAndRollsBack(Hook):
    """Edits between microbatches without a trace: a weight that it asks for, and a patched one."""

    def on_model_built(self, event):
        event.patch("decoder.layers.1.mlp", self._hold)

    def _hold(self, module):
        self._patched = module
        return module

    def on_forward_start(self, event):
        if event.step == 2 and event.microbatch == 2:
            (weight,) = event.run.parameters("decoder.layers.0.*.linear_fc1.weight").values()
            weight.data.mul_(3)
            self._patched.linear_fc2.weight.data.neg_()

    def on_step_end(self, event):
        if event.step == 3 and not event.run.rollbacks:
            event.run.request_rollback("a test", skip_data=False)


def test_a_kept_cast_never_goes_stale(workspace, monkeypatch):
    busy = {
        "data.valid": workspace.text_of(3),
        "hooks": {"checkpoint": {"every": 2}, "evaluation": {"every": 1}, "ema": {"decay": 0.5}},
    }
    (kept,) = workspace.fit(busy, TORCH, hooks=[EditsAndRollsBack()])
    monkeypatch.setattr(torch_backend.ScaledMatmul, "keep_weight", lambda *_: None)
    (fresh,) = workspace.fit(busy, TORCH, hooks=[EditsAndRollsBack()])
    assert kept.history == fresh.history


class BreaksTheLastRank(Hook):
    def on_setup(self, event):
        if event.run.ranks.rank == 1:
            multiply = torch._scaled_mm
            torch._scaled_mm = lambda *args, **kwargs: -multiply(*args, **kwargs)


def test_a_wrong_product_on_one_rank_fails_the_run_with_the_reason(workspace):
    with pytest.raises(InputError, match="fails on rank 1: the output differs from its plain"):
        workspace.fit(TORCH, layout=DP2, hooks=[BreaksTheLastRank()])
