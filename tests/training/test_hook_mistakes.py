"""Natural things for a hook to do: they work in every layout, or they get a clear error."""

import time

import pytest
import torch
from support import DP2, ONE_RANK, PP2_DP2, TP2, Probe, fit, read_status

from megatron_bridge import Hook, HookError, InputError, Trainer
from megatron_bridge.launch.local import RankError


class LeavesOut(Hook):
    by: str

    def on_forward_start(self, event):
        batch, first_half = event.batch, torch.arange(16) < 8
        if self.by == "label":
            batch.labels[:, first_half] = -100
        elif self.by == "bool mask":
            batch["loss_mask"] = ~first_half.expand(2, 16)
        else:
            batch.loss_mask[:, first_half] = 0


def test_negative_labels_and_boolean_masks_leave_tokens_out(workspace):
    first, *others = (
        workspace.fit(hooks=[LeavesOut(by=by)])[0].history for by in ("mask", "label", "bool mask")
    )
    assert others == [first, first]


class Draws(Probe):
    def on_forward_start(self, event):
        self._seen.append(("batch", event.step, event.microbatch, float(torch.rand(()))))

    def on_train_start(self, event):
        self._seen.append(("all", float(torch.rand(()))))

    on_model_built = on_step_start = on_weights_updated = on_step_end = on_train_start


@pytest.mark.slow
def test_hooks_draw_alike_on_all_ranks_and_for_a_batch_on_all_stages(workspace):
    outcomes = workspace.fit({"model.dropout": 0.1}, layout=PP2_DP2, hooks=[Draws()])
    shared, by_batch = (
        [[row for row in o.seen if row[0] == kind] for o in outcomes] for kind in ("all", "batch")
    )
    assert shared == [shared[0]] * 4
    assert len(set(shared[0])) == len(shared[0])
    assert by_batch[0] == by_batch[2] != by_batch[1] == by_batch[3]


def test_a_broad_module_pattern_gives_only_tensors(workspace):
    class Everything(Probe):
        modules = "*"

        def on_module_output(self, event):
            self._seen.append((event.name, event.output.shape[-1]))

    (outcome,) = workspace.fit({"train.train_iters": 1}, hooks=[Everything()])
    assert {("embedding", 32), ("decoder.layers.3.mlp.linear_fc1", 96)} <= set(outcome.seen)


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, torch.nn.Parameter(torch.ones(()))

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)  # the gain is never used


class Patches(Hook):
    name: str
    only_on_main: bool = False

    def on_model_built(self, event):
        if event.run.ranks.is_main or not self.only_on_main:
            event.patch(self.name, Scaled)


@pytest.mark.slow
def test_a_patched_in_parameter_may_go_without_a_gradient(workspace):
    losses = [
        workspace.fit(layout=each, hooks=[Patches(name="*.mlp")])[0].column("loss")
        for each in (ONE_RANK, DP2)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


class AddsLossOnMain(Hook):
    def on_loss_computed(self, event):
        if event.run.ranks.is_main:
            event.add_loss("z", event.logsumexp.square(), 1e-4)


class Truncates(Hook):
    def on_forward_start(self, event):
        event.batch["tokens"] = event.batch.tokens[:, :8]


class FreezesLate(Hook):
    def on_step_end(self, event):
        event.run.parameters("embedding.*")["embedding.word_embeddings.weight"].requires_grad_(
            False
        )


class MisnamesPrecision(Hook):
    def on_setup(self, event):
        event.set_precision("bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "layout", "message"),
    [
        (Patches(name="*.linear_fc1"), TP2, r"only part of the gradient of .*linear_fc1\.gain"),
        (Patches(name="*.mlp", only_on_main=True), DP2, "Call patch on every rank"),
        (Patches(name="embedding.word_embeddings"), ONE_RANK, "must keep it as `weight`"),
        (AddsLossOnMain(), TP2, "tensor-parallel ranks computed different losses"),
        (Truncates(), ONE_RANK, r"hook truncates.*must stay a tensor of shape \(2, 16\)"),
        (FreezesLate(), ONE_RANK, "Freeze parameters in on_model_built"),
        (MisnamesPrecision(), ONE_RANK, "expected 'fp32', 'bf16' or 'fp16', not 'bfloat16'"),
    ],
)
def test_what_would_split_the_ranks_or_mislead_is_refused(workspace, hook, layout, message):
    with pytest.raises(InputError, match=message):
        workspace.fit(layout=layout, hooks=[hook])


def test_exiting_from_a_hook_is_a_failure_that_names_it(workspace):
    class Exits(Hook):
        def on_step_end(self, event):
            raise SystemExit(0)

    with pytest.raises(HookError, match=r"'exits'.*request_stop"):
        workspace.fit(hooks=[Exits()])


class FailsOnRankOne(Hook):
    main_is_busy: bool

    def on_step_end(self, event):
        assert event.run.ranks.is_main, "planted"
        time.sleep(60 * self.main_is_busy)


@pytest.mark.slow
@pytest.mark.parametrize("main_is_busy", [False, True])
def test_the_status_gives_the_first_cause_whichever_rank_met_it(workspace, main_is_busy):
    recipe = workspace.recipe()
    with pytest.raises(RankError, match="planted"):
        fit(recipe, [FailsOnRankOne(main_is_busy=main_is_busy)], nproc=2)
    status = read_status(recipe.run_dir)
    assert (status["state"], status["step"]) == ("failed", 1)
    assert "'fails_on_rank_one' failed in on_step_end on rank 1" in status["reason"]


def test_a_hooks_metrics_and_an_evaluations_stay_apart(workspace):
    class Logs(Hook):
        def on_step_end(self, event):
            event.run.log("train/loss", 1)
            event.run.request_eval(split="train", samples=2)

        def on_eval_batch_end(self, event):
            event.run.log("train_eval/accuracy", 2)

    line = workspace.fit(hooks=[Logs()])[0].metrics[0]
    assert (line["train/loss"], line["train_eval/accuracy"]) == (1, 2)
    assert line["train_eval/loss"] > 5


def test_one_hook_outside_a_list_is_refused(workspace):
    with pytest.raises(InputError, match="give hooks in a list"):
        Trainer(workspace.recipe(), Hook())


def test_a_value_in_place_of_a_metrics_name_is_refused(workspace):
    class Swaps(Hook):
        def on_step_end(self, event):
            event.run.log(event.loss, 1)

    with pytest.raises(InputError, match=r"hook 'swaps', in on_step_end: log takes a name"):
        Trainer(workspace.recipe(), [Swaps()]).fit()
