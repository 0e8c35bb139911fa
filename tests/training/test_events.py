"""Which events a run emits, when, and with what."""

import functools
import os
import sys
import weakref
from contextlib import suppress
from dataclasses import FrozenInstanceError, dataclass
from pathlib import Path

import pytest
import torch
from support import ONE_RANK, PP2, PP2_VPP2, Probe, on_ranks, read_status
from torch.utils.flop_counter import FlopCounterMode

from megatron_bridge import Hook, HookError, InputError, Trainer, events
from megatron_bridge.testing import EventRecorder


def test_the_events_of_a_run_in_order(workspace):
    two = workspace.text_of(2)
    settings = {
        "data.train": two,
        "data.valid": two,
        "train.train_iters": 1,
        "train.global_batch_size": 2,
    }
    workspace.fit(settings, hooks=[recorder := EventRecorder()])
    assert [f"{name} {fields.get('name', '')}".strip() for name, fields in recorder.recorded] == [
        *["Setup", "ModelBuilt", "TrainStart", "EpochStart", "StepStart"],
        *["PhaseStart data", "BatchReady", "PhaseEnd data", "PhaseStart forward_backward"],
        *["ForwardStart", "LossComputed", "LossReady", "ForwardEnd"],
        *["BackwardStart", "BackwardEnd"],
        *["PhaseStart gradient_sync", "PhaseEnd gradient_sync", "PhaseEnd forward_backward"],
        *["GradientsReady", "PhaseStart update", "PhaseEnd update", "WeightsUpdated"],
        *["StepEnd", "EpochEnd", "LastStep"],
        *["PhaseStart evaluation", "EvalStart", "BatchReady", "EvalBatchEnd"],
        *["PhaseEnd evaluation", "EvalEnd"],
        *["MetricsReady", "PhaseStart save", "PhaseEnd save", "CheckpointSaved"],
        *["LoopEnd", "TrainEnd"],
    ]


class ChecksBackwardLabels(Probe):
    """Autograd itself tells which microbatch and chunk a backward pass belongs to."""

    def on_model_built(self, event):
        for chunk in event.run.engine.model.chunks:
            chunk.decoder.register_forward_hook(self.tag)

    def on_forward_start(self, event):
        self._place = event.microbatch, event.chunk

    def tag(self, module, inputs, output):
        output.register_hook(lambda _, place=self._place: self._seen.append(place))

    def on_backward_start(self, event):
        self._seen.append((event.microbatch, event.chunk))

    on_backward_end = on_backward_start


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(("layout", "chunks"), [(ONE_RANK, 1), (PP2, 1), (PP2_VPP2, 2)])
def test_microbatch_events_under_each_schedule(workspace, layout, chunks):
    settings = {"train.train_iters": 1, "train.global_batch_size": 10}
    outcomes = workspace.fit(
        settings, layout=layout, hooks=[EventRecorder(), ChecksBackwardLabels()]
    )
    places = [(microbatch, chunk) for microbatch in range(5) for chunk in range(chunks)]
    for outcome in outcomes:
        recorder = outcome.hooks[0]
        for name in ("ForwardStart", "ForwardEnd", "BackwardStart", "BackwardEnd"):
            assert sorted(recorder.values(name, "microbatch", "chunk")) == places
        assert outcome.seen[0::3] == outcome.seen[1::3] == outcome.seen[2::3]
        (ids,) = recorder.values("StepStart", "sample_ids")
        for microbatch, rows in recorder.values("ForwardStart", "microbatch", "sample_ids"):
            assert rows == ids[2 * microbatch :][:2]
        holds_the_loss = outcome is outcomes[-1]
        for name in ("LossComputed", "LossReady"):
            assert recorder.values(name, "microbatch") == [0, 1, 2, 3, 4] * holds_the_loss
        assert recorder.values("StepEnd", "loss") == outcomes[0].column("loss")


class CountsProducts(Probe):
    def on_forward_start(self, event):
        self._counter = FlopCounterMode(display=False).__enter__()

    def on_backward_end(self, event):
        self._counter.__exit__(None, None, None)
        self._seen.append(self._counter.get_total_flops())


class ReadsLosses(Probe):
    def on_loss_ready(self, event):
        assert not event.token_losses.requires_grad
        self._seen.append(event.token_losses.clone())
        event.token_losses.zero_()


class MasksHalf(Hook):
    def on_forward_start(self, event):
        event.batch.loss_mask[:, ::2] = 0


class AddsLoss(Probe):
    def on_loss_computed(self, event):
        self._seen.append(event.token_losses.detach().clone())
        event.add_loss("z", event.logsumexp.square())


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_loss_ready_gives_each_tokens_cross_entropy_at_no_cost(workspace, dtype):
    def fit(*hooks):
        settings = {"train.train_iters": 2, "hooks.mixed_precision": {"dtype": dtype}}
        return workspace.fit(settings, hooks=[MasksHalf(), *hooks])[0]

    plain, read = fit(CountsProducts()), fit(reader := ReadsLosses(), CountsProducts())
    assert read.history == plain.history
    assert read.seen == plain.seen
    assert min(plain.seen) > 0
    first_step = torch.cat(reader.seen[:4])
    assert first_step.shape == (8, 16)
    assert first_step[:, 1::2].mean().item() == pytest.approx(plain.column("loss")[0])

    added = fit(adder := AddsLoss(), ReadsLosses())
    assert torch.equal(torch.cat(added.seen), torch.cat(adder.seen))
    assert torch.equal(torch.cat(adder.seen[:4]), first_step)


class WatchesModules(Probe):
    modules = ("decoder.layers.?.mlp", "decoder.layers.3")

    def on_module_output(self, event):
        assert event.output.shape == (16, 2, 32)
        self._seen.append((event.step, event.microbatch, event.name, float(event.output.norm())))


@pytest.mark.slow
@pytest.mark.engine
def test_a_module_reports_once_under_its_global_name_despite_recomputation(workspace):
    (expected,) = workspace.fit(hooks=[WatchesModules(every=2)])
    assert len(expected.seen) == 2 * 4 * 5
    settings = {"model.recompute_granularity": "full", "data.valid": workspace.text_of(2)}
    first, second = workspace.fit(settings, layout=PP2_VPP2, hooks=[WatchesModules(every=2)])
    for row, expected_row in zip(
        sorted(first.seen + second.seen), sorted(expected.seen), strict=True
    ):
        assert row == (*expected_row[:3], pytest.approx(expected_row[3], rel=1e-4))


def test_a_module_pattern_that_matches_nothing_is_an_error_and_leaves_no_folder(workspace):
    recipe = workspace.recipe()
    with pytest.raises(
        InputError, match=r"hooks.watches_modules.modules: no module matches '\*.ffn'"
    ):
        Trainer(recipe, [WatchesModules(modules="*.ffn")]).fit()
    assert not recipe.run_dir.exists()


@pytest.mark.parametrize(
    ("every", "steps"),
    [(3, [3, 6]), ("20 samples", [3, 5]), ("400 tokens", [4, 7]), ("2 epochs", [5])],
)
def test_every_thins_whole_steps_and_hides_no_one_off_event_or_evaluation(workspace, every, steps):
    settings = {
        "train.train_iters": 7,
        "data.train": workspace.text_of(18),
        "data.valid": "builtin:python",
    }
    evaluation = {"hooks.evaluation": {"every": 4, "samples": 2}}
    workspace.fit(settings, evaluation, hooks=[recorder := EventRecorder(every=every)])
    for name in ("StepStart", "GradientsReady", "WeightsUpdated", "StepEnd"):
        assert recorder.values(name, "step") == steps
    assert recorder.values("BackwardEnd", "step") == [step for step in steps for _ in range(4)]
    assert recorder.values("MetricsReady", "step") == sorted({*steps, 4, 7})
    assert recorder.values("EpochEnd", "epoch") == [0, 1, 2]
    assert recorder.names("TrainStart", "EvalEnd", "TrainEnd") == [
        "TrainStart",
        "EvalEnd",
        "EvalEnd",
        "TrainEnd",
    ]


def test_epochs_pair_up_also_when_a_batch_spans_several(workspace):
    workspace.fit(
        {"data.train": workspace.text_of(3), "train.train_iters": 3},
        hooks=[recorder := EventRecorder()],
    )
    assert recorder.names("EpochStart", "EpochEnd") == ["EpochStart", "EpochEnd"] * 8
    assert recorder.values("EpochStart", "epoch") == list(range(8))


@dataclass(frozen=True)
class LossFell(events.Event):
    by: float


def test_a_users_own_event(workspace):
    class Announces(Hook):
        def on_step_end(self, event):
            event.run.emit(LossFell, by=event.step)

    class Listens(Probe):
        def on_loss_fell(self, event):
            activity = event.run.activity
            self._seen.append((event.by, activity.hook, activity.event))
            with pytest.raises(FrozenInstanceError):
                event.by = 0

    (outcome,) = workspace.fit({"train.train_iters": 2}, hooks=[Announces(), Listens()])
    assert outcome.seen == [(1, "listens", "LossFell"), (2, "listens", "LossFell")]


def test_after_an_error_every_hook_still_hears_of_the_end(workspace):
    class Breaks(Hook):
        def on_step_start(self, event):
            if event.step == 2:
                raise KeyError("first")

        def on_train_end(self, event):
            raise KeyError("second")

    recipe = workspace.recipe()
    with pytest.raises(
        HookError, match=r"'breaks' failed in on_step_start on rank 0: KeyError: 'first'"
    ):
        Trainer(recipe, [recorder := EventRecorder(), Breaks()]).fit()
    assert recorder.names()[-2:] == ["Failure", "TrainEnd"]
    status = read_status(recipe.run_dir)
    assert (status["state"], status["step"]) == ("failed", 2)
    assert "'first'" in status["reason"]


@pytest.mark.engine
def test_a_run_lets_go_of_its_model_and_its_groups(workspace):
    class Points(WatchesModules):
        def on_last_step(self, event):
            engine = event.run.engine
            self._seen = [
                weakref.ref(each) for each in (engine.model.chunks[0], engine.world.groups.tp)
            ]

    (outcome,) = workspace.fit({"hooks.ema": True}, hooks=[Points()])
    assert [each() for each in outcome.seen] == [None, None]


@pytest.mark.slow
@pytest.mark.engine
def test_a_failed_run_is_let_go_of_once_its_traceback_is(workspace):
    earlier = []

    class Fails(Hook):
        def on_step_end(self, event):
            engine = event.run.engine
            earlier.extend(map(weakref.ref, (engine.model.chunks[0], engine.world.groups.tp)))
            raise MemoryError

    class Looks(Probe):
        def on_setup(self, event):
            self._seen = [each() for each in earlier]

    try:
        workspace.fit(hooks=[Fails()])
    except HookError:
        workspace.fit()  # a retry, during which the traceback still holds the first run
    assert workspace.fit(hooks=[Looks()])[0].seen == [None, None]


class Policies(Probe):
    def on_train_start(self, event):
        for thread in Path("/proc/self/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                if "gloo_tcp" in (thread / "comm").read_text():
                    self._seen.append(os.sched_getscheduler(int(thread.name)))


def policies_during_and_after(recipe, placement):
    Trainer(recipe, [probe := Policies()], placement=placement).fit()
    return set(probe.seen), os.sched_getscheduler(0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
def test_gloos_threads_wait_their_turn_while_a_run_lasts(workspace):
    found = on_ranks(functools.partial(policies_during_and_after, workspace.recipe()), 2)
    assert found == [({os.SCHED_BATCH}, os.sched_getscheduler(0))] * 2


def test_a_run_leaves_the_process_as_it_found_it(workspace):
    from megatron.core import parallel_state

    torch.manual_seed(5)
    random_state = torch.get_rng_state()
    losses = [workspace.fit()[0].column("loss") for _ in range(2)]
    assert losses[0] == losses[1] != workspace.fit({"seed": 1})[0].column("loss")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not torch.distributed.is_initialized()
    assert parallel_state.torch is torch
