"""A hook cannot split the ranks."""

import math
import sys

import pytest
import torch
import torch.distributed as dist
from support import (
    DP2,
    ONE_RANK,
    PP2,
    PP2_DP2,
    Probe,
    Weights,
    read_status,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook, InputError
from megatron_bridge.launch.local import RankError
from megatron_bridge.testing import EventRecorder


class LoneVoice(Hook):
    rank: int

    def on_gradients_ready(self, event):
        if event.run.ranks.rank == self.rank and event.step == 2:
            event.skip("not this one")

    def on_backward_end(self, event):
        if event.run.ranks.rank == self.rank and event.step == 3:
            event.run.request_eval(samples=3)
        if event.run.ranks.rank == self.rank and event.step == 5:
            event.run.request_stop("enough")


@pytest.mark.engine
@pytest.mark.parametrize("rank", [1, 2])
def test_one_rank_skips_evaluates_and_stops_for_all(workspace, rank):
    settings = {"train.train_iters": 9, "data.valid": workspace.text_of(5)}
    outcomes = workspace.fit(
        settings, layout=PP2_DP2, hooks=[LoneVoice(rank=rank), Weights(), EventRecorder()]
    )
    who = f"(lone_voice, rank {rank})"
    for outcome in outcomes:
        recorder = outcome.hooks[-1]
        assert recorder.values("UpdateSkipped", "step", "reason") == [(2, f"not this one {who}")]
        assert recorder.values("WeightsUpdated", "step") == [1, 3, 4, 5]
        assert recorder.values("LastStep", "step", "state") == [(5, "stopped")]
        assert recorder.values("MetricsReady", "metrics") == outcome.metrics
        assert outcome.result == outcomes[0].result
    result = outcomes[0].result
    assert (result.step, result.progress.updates, result.progress.samples) == (5, 4, 40)
    assert read_status(result.directory) == {
        "state": "stopped",
        "step": 5,
        "reason": f"enough {who}",
    }
    assert [line["step"] for line in outcomes[0].metrics if "val/loss" in line] == [3, 5]
    assert outcomes[0].column("lr")[1] == outcomes[0].column("lr")[2]
    assert same_weights(weights_at(1, outcomes), weights_at(2, outcomes))


class StopsIn(Hook):
    handler: str
    requeue: bool = False

    def ask(self, event):
        run = event.run
        if event.handler == self.handler and run.ranks.rank == run.ranks.world_size - 1:
            run.request_stop("asked", requeue=self.requeue)

    on_train_start = on_step_start = on_eval_end = on_metrics_ready = ask


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "evaluate_every", "last_step"),
    [
        ("on_train_start", 2, 0),
        ("on_step_start", 2, 1),
        ("on_eval_end", 2, 2),
        ("on_metrics_ready", 1, 1),
        ("on_metrics_ready", 3, 2),
    ],
)
def test_when_a_stop_takes_effect(workspace, handler, evaluate_every, last_step):
    settings = {"data.valid": workspace.text_of(2), "hooks.evaluation.every": evaluate_every}
    for outcome in workspace.fit(settings, layout=DP2, hooks=[StopsIn(handler=handler)]):
        assert (outcome.result.state, outcome.result.step) == ("stopped", last_step)
        assert outcome.column("step").count(last_step) == 1
        assert "val/loss" in outcome.metrics[-1]


def test_a_requeue_interrupts_without_evaluating_unless_another_hook_stops_for_good(workspace):
    settings = {"data.valid": workspace.text_of(2)}
    requeue = StopsIn(handler="on_step_start", requeue=True)
    (outcome,) = workspace.fit(settings, hooks=[requeue])
    assert read_status(outcome.result.directory)["state"] == "interrupted"
    assert outcome.column("val/loss") == []
    (outcome,) = workspace.fit(settings, hooks=[requeue, StopsIn(handler="on_step_start")])
    assert outcome.result.state == "stopped"


def test_asking_for_an_evaluation_from_an_evaluation_ends(workspace):
    class Insatiable(Hook):
        def on_eval_end(self, event):
            event.run.request_eval()

    settings = {"data.valid": workspace.text_of(4), "hooks.evaluation.samples": 2}
    workspace.fit(settings, hooks=[Insatiable(), recorder := EventRecorder()])
    assert recorder.names("EvalEnd") == ["EvalEnd"] * 2


class LogsUnevenly(Hook):
    def on_step_end(self, event):
        run, rank = event.run, event.run.ranks.rank
        for reduce in ("mean", "sum", "max", "min", "rms", "norm"):
            for value in [[-3.0], [], [torch.tensor(-4.0), -12], []][rank]:
                run.log(reduce, value, reduce=reduce)
        run.log("weighted", rank, weight=rank)
        if event.step % 2 == 0 and rank == 3:
            run.log(f"only/{event.step}", math.nan if event.step == 4 else 7)


@pytest.mark.slow
def test_metrics_come_from_any_subset_of_ranks(workspace):
    outcomes = workspace.fit(layout=PP2_DP2, hooks=[LogsUnevenly()])
    expected = {"mean": -19 / 3, "sum": -19, "max": -3, "min": -12, "rms": 13 / 3**0.5, "norm": 13}
    for line in outcomes[0].metrics:
        assert {name: line[name] for name in expected} == pytest.approx(expected)
        assert line["weighted"] == pytest.approx(14 / 6)
    extras = [
        {k: v for k, v in line.items() if k.startswith("only")} for line in outcomes[0].metrics
    ]
    assert extras == [{}, {"only/2": 7}, {}, {"only/4": None}]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.log("loss", 1), "the loop reports 'loss' itself"),
        (lambda run: run.log("x", "high"), "one number at a time, not 'high'"),
        (lambda run: run.log("x", torch.ones(2)), r"not a tensor of shape \(2,\)"),
        (lambda run: run.log("x", 1, reduce="avg"), "reduce must be one of mean, sum"),
        (lambda run: (run.log("x", 1), run.log("x", 1, reduce="max")), "Use one of them"),
        (lambda run: run.request_eval(), "no 'valid' data"),
        (lambda run: run.parameters("mlp"), r"no parameter matches 'mlp'.*try '\*mlp\*'"),
    ],
)
def test_a_misuse_of_the_run_says_what_to_change(workspace, misuse, message):
    class Misuses(Hook):
        def on_step_end(self, event):
            misuse(event.run)

    with pytest.raises(InputError, match=message):
        workspace.fit(hooks=[Misuses()])


class CountsCollectives(Probe):
    """Counts the calls into torch.distributed that come straight from our code."""

    def on_train_start(self, event):
        self._count = 0
        sys.setprofile(self.count)

    def count(self, frame, kind, argument):
        if kind == "call" and frame.f_globals.get("__name__", "").startswith(dist.__name__):
            self._count += frame.f_back.f_globals["__name__"].startswith("megatron_bridge")

    def on_step_start(self, event):
        self._seen.append(self._count)
        self._count = 0
        if event.step == 4:
            sys.setprofile(None)

    def on_gradients_ready(self, event):
        event.run.log("mlp_norm", sum(event.norms("*.mlp.*").values()))

    def on_train_end(self, event):
        sys.setprofile(None)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "expected"), [(ONE_RANK, 0), (PP2, 3)])
def test_an_ordinary_step_makes_three_collectives_and_none_on_one_rank(workspace, layout, expected):
    checks = {"numeric_checks": {"num_zeros": True, "params_norm": True}}
    for outcome in workspace.fit(
        checks, layout=layout, hooks=[EventRecorder(), CountsCollectives()]
    ):
        assert outcome.seen[2:] == [expected, expected]


class RaisesOnOneRank(Hook):
    def on_forward_end(self, event):
        if event.run.ranks.rank == 1 and event.step == 2:
            raise ZeroDivisionError("planted")


def test_a_hook_that_raises_ends_the_job_under_its_name(workspace):
    message = (
        "hook 'raises_on_one_rank' failed in on_forward_end on rank 1: ZeroDivisionError: planted"
    )
    with pytest.raises(RankError, match=message):
        workspace.fit(layout=DP2, hooks=[RaisesOnOneRank()])


class ReadsTheClock(Probe):
    every = "0.05 s"

    def on_step_end(self, event):
        self._seen.append(event.step)


@pytest.mark.slow
def test_an_interval_of_time_falls_on_the_same_steps_on_every_rank(workspace):
    first, second = workspace.fit({"train.train_iters": 20}, layout=DP2, hooks=[ReadsTheClock()])
    assert first.seen == second.seen != []
