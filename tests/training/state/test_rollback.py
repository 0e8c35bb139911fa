"""Rollbacks, and the guard that asks for them."""

import json
import math
import re

import pytest
from support import PP2_DP2, Probe, prose, read_tensors, same_weights, saved_steps

from megatron_bridge import Hook, HookError, Trainer
from megatron_bridge.data.order import DataOrder
from megatron_bridge.hooks import SpikeGuard
from megatron_bridge.testing import EventRecorder, Interrupt


class RollsBackOnce(Hook):
    at: int
    skip_data: bool = True

    def on_backward_end(self, event):
        run = event.run
        if (
            event.step == self.at
            and run.ranks.rank == run.ranks.world_size - 1
            and not run.rollbacks
        ):
            run.request_rollback("planned", skip_data=self.skip_data)
            run.request_save(tag="cancelled")


class CountsSteps(Probe):
    def on_step_end(self, event):
        self._seen.append(event.step)

    def state_dict(self):
        return {"seen": self._seen}

    def load_state_dict(self, state):
        self._seen = state["seen"]


class NeverForgets(CountsSteps):
    rewinds = False


SAVING = {
    "hooks": {"checkpoint": {"every": 2, "keep": None}, "ema": {"decay": 0.5}},
    "train.train_iters": 6,
}


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("at", [4, 6], ids=["midway", "at the last step"])
def test_one_rank_rolls_all_back_and_without_a_skip_the_run_is_the_unbroken_one(
    workspace, shared_workspace, at
):
    settings = SAVING | {"model.dropout": 0.1}
    unbroken = shared_workspace.reference(settings, layout=PP2_DP2)
    hooks = [RollsBackOnce(at=at, skip_data=False), NeverForgets(), CountsSteps()]
    outcomes = workspace.fit(settings, layout=PP2_DP2, hooks=hooks)
    for outcome in outcomes:
        assert outcome.seen == [1, 2, 3, 4, 5, 6]
        assert outcome.hooks[1].seen == [*range(1, at + 1), *range(at - 1, 7)]
    assert outcomes[0].history == unbroken.history
    assert same_weights(read_tensors(outcomes[0].checkpoint()), read_tensors(unbroken.checkpoint()))
    assert saved_steps(outcomes[0].result.directory) == "2 4 6"


class CrashesAfterTheRollback(Hook):
    def on_step_start(self, event):
        assert not event.run.rollbacks


@pytest.mark.slow
def test_the_skip_is_recorded_so_that_a_resume_repeats_it(workspace):
    (expected,) = workspace.fit(SAVING, hooks=[RollsBackOnce(at=4), recorder := EventRecorder()])
    order = DataOrder(1234, expected.result.progress.epoch_size)
    assert recorder.values("StepStart", "sample_ids") == [
        tuple(order.take(8 * i, 8)) for i in range(8)
    ]
    assert expected.column("samples") == [8, 16, 24, 32, 40, 48]
    (record,) = json.loads((expected.result.directory / "rollbacks.json").read_text())
    assert record == {
        "from_step": 4,
        "to_step": 2,
        "reason": "planned (rolls_back_once)",
        "skipped": [16, 32],
    }

    here = {"run_dir": workspace.folder / "crashing"}
    with pytest.raises(HookError):
        workspace.fit(SAVING, here, hooks=[RollsBackOnce(at=4), CrashesAfterTheRollback()])
    workspace.fit(SAVING, here, hooks=[Interrupt(at=5)])
    (here["run_dir"] / "rollbacks.json").unlink()  # by now a checkpoint has the record too
    assert workspace.fit(SAVING, here)[0].history == expected.history


def test_pruning_that_was_under_way_spares_the_checkpoint_rolled_back_to(workspace):
    class GoesBack(Probe):
        def on_step_end(self, event):
            if event.step == 5 and not event.run.rollbacks:
                event.run.request_rollback("planned", before=3)

        def on_step_start(self, event):
            if event.run.rollbacks:
                self._seen.append([each.step for each in event.run.checkpoints])

    (outcome,) = workspace.fit(SAVING, {"hooks.checkpoint.keep": 1}, hooks=[GoesBack()])
    assert outcome.seen[0] == [2]


def test_without_a_checkpoint_the_run_stops(workspace):
    result = workspace.fit(hooks=[RollsBackOnce(at=2)])[0].result
    assert (result.state, result.step) == ("stopped", 2)
    assert "no checkpoint to roll back to" in result.reason


class Poison(Hook):
    """Some batches of the data order teach the model to predict token 0, with great force."""

    batches: list[int]

    def on_train_start(self, event):
        order = DataOrder(event.run.recipe.seed, event.run.progress.epoch_size)
        self._ids = {int(i) for batch in self.batches for i in order.take(8 * (batch - 1), 8)}

    def on_loss_computed(self, event):
        if self._ids.intersection(event.batch.sample_ids.tolist()):
            event.add_loss("poison", event.logsumexp - event.logits()[..., 0], weight=1e6)


LONG = {
    "model.num_layers": 1,
    "train": {"train_iters": 120, "micro_batch_size": 8},
    "optimizer": {"lr": 0.003, "clip_grad": 0},
    "scheduler.lr_decay_style": "constant",
    "data.split": [95, 5],
    "hooks.checkpoint.every": 10,
}


@pytest.mark.slow
def test_a_guarded_run_recovers_from_poisoned_batches_and_an_unguarded_one_does_not(workspace):
    # Words alone: a batch of underlines is a true spike. And a rate at which rounding stays small.
    workspace.write("train.txt", " ".join(re.findall("[a-z]+", prose(24_000))))
    poison = [Poison(batches=[25, *range(33, 40)])]
    (clean,) = workspace.fit(LONG, {"hooks.spike_guard": True})
    (unguarded,) = workspace.fit(LONG, hooks=poison)
    (guarded,) = workspace.fit(LONG, {"hooks.spike_guard": True}, hooks=poison)
    print([each.result.metrics["val/loss"] for each in (clean, guarded, unguarded)])
    assert not any(clean.column("skipped"))
    (record,) = json.loads((guarded.result.directory / "rollbacks.json").read_text())
    assert (record["from_step"], record["to_step"]) == (37, 30)
    assert [line["step"] for line in guarded.metrics if line["skipped"]] == [25, 31, 32]
    assert guarded.result.metrics["val/loss"] < clean.result.metrics["val/loss"] + 0.1
    assert unguarded.result.metrics["val/loss"] > clean.result.metrics["val/loss"] + 0.5


def test_the_budget_ends_a_run_that_rollbacks_do_not_help(workspace):
    guard = {"patience": 2, "max_rollbacks": 2}
    nan = {"kind": "nan", "step": 3, "steps": 99, "once": False}
    (outcome,) = workspace.fit(
        {"hooks": {"spike_guard": guard, "fault_injection": nan}, "train.train_iters": 50}
    )
    assert (outcome.result.state, outcome.result.step) == ("stopped", 4)
    assert "2 rollbacks have not helped" in outcome.result.reason
    records = json.loads((outcome.result.directory / "rollbacks.json").read_text())
    assert [(each["to_step"], each["skipped"]) for each in records] == [(0, [0, 32]), (0, [32, 64])]


def test_fp16_finding_its_range_is_no_reason_to_roll_back(workspace):
    scaling = {"dtype": "fp16", "initial_loss_scale": 2**30}
    (outcome,) = workspace.fit(
        {"hooks": {"spike_guard": {"patience": 2}, "mixed_precision": scaling}}
    )
    assert (outcome.column("skipped"), outcome.result.state) == ([True] * 4, "finished")
    guard, fixed = {"patience": 2, "max_rollbacks": 0}, {"dtype": "fp16", "loss_scale": 2**30}
    (outcome,) = workspace.fit({"hooks": {"spike_guard": guard, "mixed_precision": fixed}})
    assert (outcome.result.state, outcome.result.step) == ("stopped", 2)


def test_the_spike_guard_knows_a_fixed_scale_from_any_hook(workspace):
    class Overflows(Hook):
        def on_setup(self, event):
            event.set_precision("fp16", loss_scale=2.0**60)

    guard = SpikeGuard(patience=2, max_rollbacks=0)
    result = Trainer(workspace.recipe(), [Overflows(), guard]).fit()
    assert not math.isfinite(result.metrics["grad_norm"])
    assert (result.state, result.step) == ("stopped", 2)
