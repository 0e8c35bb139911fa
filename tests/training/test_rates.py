"""Hooks' requests to scale the learning rate and to set the weight decay."""

from typing import ClassVar

import pytest
import torch
from support import Probe, in_one_launch, read_tensors, same_weights

from megatron_bridge import Hook, InputError
from megatron_bridge.testing import EventRecorder, Interrupt

LR = 0.01
FLAT = {"model.num_layers": 2, "optimizer.lr": LR, "scheduler.lr_decay_style": "constant"}
MLP = "*.mlp.*"


class Asks(Hook):
    value: float = 0.5
    match: str | None = "*"
    step: int = 2
    handler: str = "on_step_end"
    setting: str = "lr_scale"
    rank: int | None = None

    def ask(self, event):
        run = event.run
        is_due = event.handler == self.handler and run.progress.step == self.step
        if is_due and self.rank in (None, run.ranks.rank):
            getattr(run, f"request_{self.setting}")(self.value, self.match)

    on_train_start = on_step_start = on_gradients_ready = on_step_end = ask
    on_metrics_ready = on_checkpoint_saved = ask


class AsksLate(Asks):
    """No hook handles `GradientsReady`, so nothing else makes the ranks agree in time."""

    handler: str = "on_metrics_ready"
    on_gradients_ready: ClassVar = None


def at_start(**options):
    return Asks(step=0, handler="on_train_start", **options)


def weights(outcome):
    return read_tensors(outcome.checkpoint(), "weights/")


@pytest.mark.parametrize("name", ["adamw", "muon", "torch.optim:SGD"])
def test_requests_do_what_the_recipes_keys_do(shared_workspace, name):
    groups = [{"match": MLP, "lr_mult": 0.125, "weight_decay": 2}]
    stated = {"name": name, "lr": LR / 2, "weight_decay": 0.5, "groups": groups}
    hooks = {
        "all": at_start(),
        "one": at_start(match=MLP),
        "two": at_start(match=MLP, value=0.25),
        "decay": at_start(setting="weight_decay", match="*.self_attention.*"),
        "table": at_start(setting="weight_decay", match="embedding.*"),
        "more": at_start(setting="weight_decay", match=MLP, value=2),
    }
    (asked,) = shared_workspace.fit(FLAT, {"optimizer.name": name}, hooks=hooks)
    (expected,) = shared_workspace.fit(FLAT, {f"optimizer.{k}": v for k, v in stated.items()})
    assert same_weights(weights(asked), weights(expected))
    assert (asked.column("lr"), asked.column(f"lr/{MLP}")) == ([LR / 2] * 4, [LR / 16] * 4)


def test_a_decay_without_a_pattern_spares_norms(shared_workspace):
    (asked,) = shared_workspace.fit(FLAT, hooks=[at_start(setting="weight_decay", match=None)])
    (expected,) = shared_workspace.fit(FLAT, {"optimizer.weight_decay": 0.5})
    assert same_weights(weights(asked), weights(expected))


@pytest.mark.parametrize(
    "event", ["step_start", "gradients_ready", "metrics_ready", "checkpoint_saved"]
)
def test_a_request_counts_from_the_next_step_also_across_a_stop(shared_workspace, event):
    settings = FLAT | {"hooks.checkpoint": {"every": 2, "background": False}}
    here = {"run_dir": shared_workspace.folder / event}
    asks, recorder = Asks(handler=f"on_{event}"), EventRecorder()
    (unbroken,) = shared_workspace.fit(settings, hooks=[asks, recorder])
    assert (
        unbroken.column("lr") == recorder.values("WeightsUpdated", "lr") == [LR, LR, LR / 2, LR / 2]
    )
    for stop in 2, 3, 4:
        (resumed,) = shared_workspace.fit(settings, here, hooks=[asks, Interrupt(at=stop)])
    assert resumed.history == unbroken.history


def test_a_hooks_later_factor_replaces_its_earlier_one_and_goes_with_the_hook(workspace, notices):
    class Steps(Hook):
        def on_step_end(self, event):
            for factor in 1 / event.step, 7, 1 / event.step:
                event.run.request_lr_scale(factor)

    settings = FLAT | {"run_dir": workspace.folder / "run", "train.train_iters": 5}
    workspace.fit(settings, hooks=[Steps(), Interrupt(at=4)])
    assert workspace.fit(settings)[0].column("lr") == pytest.approx([LR, LR, LR / 2, LR / 3, LR])
    assert "lr_scale 0.333333 of hook steps: no longer applies" in notices.text


class RollsBack(Hook):
    lowers: bool = False

    def on_step_end(self, event):
        if event.step == 4 and not event.run.rollbacks:
            event.run.request_rollback("again", before=3)
            if self.lowers:
                event.run.request_lr_scale(0.1)


class AsksUntilRollback(Asks):
    def on_step_end(self, event):
        if not event.run.rollbacks:
            self.ask(event)


class Outlasts(AsksUntilRollback):
    rewinds = False


@pytest.mark.parametrize(
    ("hooks", "factor"),
    [
        ([RollsBack(), AsksUntilRollback(step=2)], 0.5),
        ([RollsBack(), AsksUntilRollback(step=3)], 1),
        ([RollsBack(), AsksUntilRollback(step=4)], 1),
        ([RollsBack(), Outlasts(step=3)], 0.5),
        ([RollsBack(), Outlasts(step=4)], 0.5),
        ([RollsBack(lowers=True)], 0.1),
    ],
)
def test_factors_rewind_with_their_hooks(workspace, hooks, factor):
    class StopsOnceBack(Hook):
        def on_checkpoint_loaded(self, event):
            if event.run.job == self._job:
                event.run.request_stop("now", requeue=True)

        def on_train_start(self, event):
            self._job = event.run.job

        _job: str = ""

    settings = FLAT | {"model.num_layers": 1, "hooks.checkpoint": {"every": 2, "background": False}}
    expected = pytest.approx([LR, LR, LR * factor, LR * factor])
    assert workspace.fit(settings, hooks=hooks)[0].column("lr") == expected
    here = {"run_dir": workspace.folder / "stopped"}
    ends = [workspace.fit(settings, here, hooks=[*hooks, StopsOnceBack()])[0] for _ in range(2)]
    assert [each.result.step for each in ends] == [2, 4]
    assert ends[1].column("lr") == expected


@pytest.mark.slow
def test_one_rank_asks_for_all_and_all_count_once(workspace):
    hooks = {
        "last": [AsksLate(rank=1)],
        "all": [Asks()],
        "early": [Asks(handler="on_step_start", rank=1)],
    }
    jobs = {name: (workspace.recipe(FLAT), each) for name, each in hooks.items()}
    outcomes = in_one_launch(jobs, nproc=2)[0]
    for outcome in outcomes.values():
        assert outcome.column("lr") == [LR, LR, LR / 2, LR / 2]
        assert same_weights(weights(outcome), weights(outcomes["all"]))
    with pytest.raises(
        InputError, match=r"hook 'by_rank' calls request_lr_scale\(0.0, .* on one rank"
    ):
        in_one_launch({"": (workspace.recipe(FLAT), [ByRank()])}, nproc=2)


class ByRank(Hook):
    def on_step_end(self, event):
        event.run.request_lr_scale(event.run.ranks.rank)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"a": at_start(value=-1)}, "hook 'a'.* takes a finite number of at least 0"),
        ({"a": at_start(value=torch.nan)}, "takes a finite number"),
        ({"a": at_start(match="mlp")}, "no parameter matches 'mlp'"),
        ({"a": at_start(match="embedding.*")}, "matches 'embedding.*' is frozen"),
        (
            {"a": at_start(setting="weight_decay"), "b": at_start(setting="weight_decay", value=0)},
            "hooks 'a' and 'b' ask for the weight decays 0.5 and 0 of decoder",
        ),
    ],
)
def test_a_bad_request_names_its_hook(shared_workspace, hooks, message):
    with pytest.raises(InputError, match=message):
        shared_workspace.fit(FLAT, {"hooks.finetune.freeze": "embedding.*"}, hooks=hooks)


def test_a_rate_that_is_set_through_the_engine_is_logged_or_refused(shared_workspace):
    class Sets(Probe):
        def on_step_start(self, event):
            for group in event.run.engine.optimizer.megatron.param_groups:
                group["lr"] = LR / 2

    (direct,) = shared_workspace.fit(FLAT, hooks=[Sets()])
    (expected,) = shared_workspace.fit(FLAT, {"optimizer.lr": LR / 2})
    assert direct.history == expected.history
    with pytest.raises(InputError, match=r"Use run\.request_lr_scale"):
        shared_workspace.fit(FLAT, {"optimizer.name": "muon"}, hooks=[Sets()])
