"""Routing biases move once for each update, by the loads of the global batch, and resume."""

import pytest
import torch
from family_models import packed
from support import Probe, assert_same_metrics, fit, in_one_launch, read_tensors, same_weights

from megatron_bridge import Hook
from megatron_bridge.testing import Interrupt

pytestmark = [pytest.mark.engine, pytest.mark.slow]

RATE = 0.013
MODEL = {
    "model.num_layers": 2,
    "model.init_method_std": 0.2,
    "model.moe": {
        "num_experts": 6,
        "router_score_function": "sigmoid",
        "router_num_groups": 2,
        "router_group_topk": 1,
        "router_enable_expert_bias": True,
        "router_bias_update_rate": RATE,
    },
}
LAYOUTS = {
    "dp2": {"model.recompute_granularity": "full"},
    "ep2": {"parallel.ep": 2, "parallel.shard": "parameters"},
    "tp2": {"parallel.tp": 2, "parallel.sequence_parallel": True},
    "pp2": {"parallel.pp": 2},
    "cp2": {"parallel.cp": 2},
}


class SkipsSecond(Hook):
    def on_gradients_ready(self, event):
        if event.step == 2:
            event.skip("a skipped update moves no bias")


class Loads(Probe):
    """The choices of the last layer's router in training, without the padding."""

    def on_train_start(self, event):
        router = dict(event.run.engine.model.modules())["decoder.layers.1.mlp.router"]

        def note(module, inputs, output):
            if training := event.run.training_pass:
                mask = training.batch.loss_mask
                ends = [int(row.nonzero().max()) + 1 if row.any() else 0 for row in mask]
                chosen = output[1].view(16, len(mask), -1)
                load = sum(chosen[:end, row].sum(0) for row, end in enumerate(ends))
                self._seen.append((event.run.progress.step, load))

        router.register_forward_hook(note)


def biases(outcome):
    tensors = read_tensors(outcome.checkpoint(), "weights/")
    return {name: each for name, each in tensors.items() if name.endswith("expert_bias")}


@pytest.fixture(scope="module")
def settings(shared_workspace):
    return MODEL | packed(shared_workspace) | {"data.valid": shared_workspace.text_of(4)}


@pytest.fixture(scope="module")
def one_rank(shared_workspace, settings):
    return shared_workspace.fit(settings, hooks=[SkipsSecond(), Loads()])[0]


def test_the_biases_follow_the_formula(one_rank):
    expected = torch.zeros(6)
    for step in 1, 3, 4:
        load = sum(each for at, each in one_rank.seen if at == step).float()
        expected += RATE * (load.mean() - load).sign()
    assert expected.any()
    torch.testing.assert_close(
        biases(one_rank)["decoder.layers.1.mlp.router.expert_bias"], expected
    )


def test_every_layout_gives_the_same_biases_also_after_a_resume(
    shared_workspace, settings, one_rank
):
    jobs = {n: (shared_workspace.recipe(settings, LAYOUTS[n]), [SkipsSecond()]) for n in LAYOUTS}
    fit(stopped := shared_workspace.recipe(settings), [SkipsSecond(), Interrupt(at=3)])
    resumed = shared_workspace.recipe(settings, LAYOUTS["ep2"], {"run_dir": stopped.run_dir})
    for outcome in in_one_launch(jobs | {"resumed": (resumed, [SkipsSecond()])}, 2)[0].values():
        assert same_weights(biases(outcome), biases(one_rank))
        assert_same_metrics(outcome, one_rank)


def test_in_bf16_they_keep_their_small_steps_and_a_frozen_router_keeps_them(workspace):
    frozen = {"hooks.finetune.freeze": ["*.0.mlp.router.*"], "hooks.mixed_precision.dtype": "bf16"}
    first, second = biases(workspace.fit(MODEL, frozen, {"train.train_iters": 1})[0]).values()
    assert not first.any()
    assert second.abs().max() == torch.tensor(RATE)
