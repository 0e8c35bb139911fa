"""Grouped experts, and those that must run one after another, keep the ranks together."""

import pytest
import torch
from support import DP2, Probe, assert_same_metrics

from megatron_bridge import Hook

pytestmark = [pytest.mark.engine, pytest.mark.slow]

# Wide experts, so that several of DDP's buckets lie within one layer's.
MOE = {"model.moe": {"num_experts": 8, "ffn_hidden_size": 256}, "model.num_layers": 1}


class KeepsKernel(Probe):
    def on_train_start(self, event):
        self._seen = event.run.kernels["experts"]


class StarvesARank(Hook):
    """The first half of each batch goes to the first two experts, and the rest to the last two."""

    def on_train_start(self, event):
        router = event.run.engine.model.chunks[0].decoder.layers[0].mlp.router
        gating = router.gating
        router.gating = lambda hidden: gating(hidden) + self._bias

    def on_forward_start(self, event):
        if event.microbatch == 0:
            ranks, rows = event.run.ranks, len(event.batch.tokens)
            first = ranks.dp_rank * rows
            self._bias = torch.zeros(rows, 8)
            for row in range(rows):
                self._bias[row, slice(0, 2) if first + row < 4 else slice(6, 8)] = 20.0


def test_a_rank_whose_experts_get_no_row_stays_in_step(workspace):
    (expected,) = workspace.fit(MOE, {"train.micro_batch_size": 8}, hooks=[StarvesARank()])
    outcome, *_ = workspace.fit(MOE, layout=(4, {"parallel.ep": 2}), hooks=[StarvesARank()])
    assert_same_metrics(outcome, expected)


class HooksAnExpertOnOneRank(Probe):
    def on_step_start(self, event):
        if event.step == 2 and event.run.ranks.is_main:
            modules, seen = dict(event.run.engine.model.modules()), self._seen
            expert = modules["decoder.layers.0.mlp.experts.3"]
            expert.register_forward_hook(lambda *_: seen.append(True))


@pytest.mark.parametrize("gathers_late", [False, True])
def test_a_hook_on_one_ranks_expert_runs_and_splits_nothing(
    workspace, shared_workspace, gathers_late
):
    layout = 2, {"parallel.overlap_param_gather": gathers_late}
    main, other = workspace.fit(MOE, layout=layout, hooks=[HooksAnExpertOnOneRank()])
    assert (len(main.seen), len(other.seen)) == (6, 0)
    assert_same_metrics(main, shared_workspace.reference(MOE))


class HooksAnExpertInAPatch(Hook):
    def on_model_built(self, event):
        def hooked(expert):
            if event.run.ranks.is_main:
                expert.register_forward_hook(lambda *_: None)
            return expert

        event.patch("*.experts.3", hooked)


class WatchesAnExpert(Probe):
    modules: tuple = ("*.experts.3",)

    def on_module_output(self, event):
        self._seen.append(event.step)


def test_experts_that_one_rank_or_step_cannot_group_are_never_grouped(workspace):
    for outcome in workspace.fit(MOE, layout=DP2, hooks=[HooksAnExpertInAPatch(), KeepsKernel()]):
        assert outcome.seen == "sequential"
    (outcome,) = workspace.fit(MOE, hooks=[WatchesAnExpert(every=2), KeepsKernel()])
    assert (outcome.seen, set(outcome.hooks[0].seen)) == ("sequential", {2, 4})


def test_layer_statistics_leave_the_experts_grouped_and_the_run_as_it_is(workspace):
    def fit(**options):
        statistics = {"hooks.layer_statistics": {"every": 2, **options}} if options else {}
        return workspace.fit(MOE, statistics, hooks=[KeepsKernel()])[0]

    plain, watched, by_expert = fit(), fit(layers=[]), fit(layers=["*.experts.?"])
    assert (watched.seen, watched.column("loss")) == ("grouped", plain.column("loss"))
    assert by_expert.seen == "sequential"
    assert "layer/decoder.layers.0.mlp.experts.3/activation_rms" in by_expert.metrics[1]
