"""Hangs, crashes, restarts and stragglers."""

import re
import sys
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from jobs import ROOT, TRAIN, Job
from support import DP2, PP2_DP2, TP2, Probe, fit, read_metrics, read_status

from megatron_bridge import Hook, HookError
from megatron_bridge.hooks import Watchdog
from megatron_bridge.launch.local import RankError
from megatron_bridge.testing import EventRecorder

pytestmark = pytest.mark.slow


def failure_of(workspace, settings, hooks=(), layout=DP2):
    recipe = workspace.recipe(
        layout[1], {"hooks.watchdog.step": 3, "parallel.distributed_timeout_minutes": 30}, settings
    )
    with pytest.raises(RankError):
        fit(recipe, hooks, nproc=layout[0])
    status = read_status(recipe.run_dir)
    assert status["state"] == "failed"
    return status["reason"], recipe.run_dir


def fault(kind, **options):
    return {"hooks.fault_injection": {"kind": kind, "rank": 1, "step": 3, **options}}


def test_a_hook_that_sleeps_for_ever_is_named_with_its_stack(workspace):
    reason, folder = failure_of(workspace, fault("hang"), layout=PP2_DP2)
    assert (
        "at step 3, past the step limit of 3 s: rank 1 hung in hook 'fault_injection', "
        "at ForwardStart, in the phase forward_backward."
    ) in reason
    stacks = [path.read_text() for path in sorted(folder.glob("failures/*/rank_*.txt"))]
    assert ["in strike" in each for each in stacks] == [False, True, False, False]


def test_a_frozen_rank_is_named(workspace):
    assert "rank 1 gave no answer: frozen" in failure_of(workspace, fault("freeze"))[0]


class LoneBarrier(Hook):
    def on_step_end(self, event):
        if event.run.ranks.is_main and event.step == 2:
            dist.barrier()


def test_a_barrier_on_one_rank_is_a_bounded_failure_that_names_the_hook(workspace):
    reason, _ = failure_of(workspace, {}, [LoneBarrier()])
    assert "rank 0 hung in hook 'lone_barrier', at StepEnd" in reason


class Dawdles(Hook):
    phase: str
    from_step: int = 0

    def on_phase_start(self, event):
        if event.name == self.phase and event.run.progress.step >= self.from_step:
            time.sleep(600)


def test_a_save_has_a_limit_of_its_own(workspace):
    settings = {"hooks.watchdog": {"step": "1 h", "save": 1}}
    reason, _ = failure_of(workspace, settings, [Dawdles(phase="save")])
    assert "past the save limit of 1 s: ranks 0, 1 hung in hook 'dawdles'" in reason


def test_a_limit_that_is_not_set_is_learned(workspace):
    settings = {"hooks.watchdog": {"step": None, "least": 2, "factor": 3}}
    reason, _ = failure_of(workspace, settings, [Dawdles(phase="update", from_step=4)])
    assert re.search(r"at step 4, past the step limit of \d\d?(\.\d+)? s", reason)


@pytest.mark.quick
def test_a_learned_limit_stays_ahead_of_the_collectives_timeout(workspace):
    recipe = workspace.recipe({"parallel.distributed_timeout_minutes": 5})
    watchdog = Watchdog()
    watchdog.load_state_dict({"longest": {"setup": 60.0}})
    assert watchdog.limit("setup", SimpleNamespace(recipe=recipe)) == 270


def test_a_failure_in_the_set_up_of_a_later_job_is_recorded(workspace):
    class Breaks(Hook):
        def on_model_built(self, event):
            raise MemoryError("planted")

    settings = {"run_dir": workspace.folder / "run", "hooks.exit_conditions.interval": 2}
    workspace.fit(settings)
    with pytest.raises(HookError):
        workspace.fit(settings, hooks=[Breaks()])
    status = read_status(settings["run_dir"])
    assert (status["state"], status["step"], "planted" in status["reason"]) == ("failed", 2, True)
    (record,) = settings["run_dir"].glob("failures/*.txt")
    assert "MemoryError: planted" in record.read_text()


class SlowEvaluation(Hook):
    def on_eval_batch_end(self, event):
        time.sleep(0.25)


def test_an_evaluation_longer_than_a_step_is_no_hang(workspace):
    settings = {"hooks.watchdog.step": 3, "data.valid": workspace.text_of(40), "parallel.pp": 2}
    assert (
        workspace.fit(settings, layout=DP2, hooks=[SlowEvaluation()])[0].result.state == "finished"
    )


STUCK = """
import re, time
from megatron_bridge import Hook

class HoldsTheLock(Hook):
    def on_step_end(self, event):
        re.match("(a+)+b", "a" * 99)

class StuckInSetup(Hook):
    def on_model_built(self, event):
        time.sleep(600)
"""


@pytest.mark.parametrize(
    ("kind", "limit", "expected"),
    [
        ("HoldsTheLock", "step", r'stuck\.py", line 7 in on_step_end'),
        (
            "StuckInSetup",
            "setup",
            "past the setup limit of 3 s: rank 0 hung in hook 'mine', at ModelBuilt",
        ),
    ],
)
def test_a_single_process_that_hangs_ends_too(workspace, kind, limit, expected):
    hook = f"hooks.mine.type={workspace.write('stuck.py', STUCK)}:{kind}"
    with Job([*TRAIN, "recipe.yaml", hook, f"hooks.watchdog.{limit}=3"], workspace.folder) as job:
        assert job.wait() == 1
        assert re.search(expected, job.output)


def losses(folder):
    return [(line["step"], line["loss"]) for line in read_metrics(folder)]


def test_the_launcher_restarts_until_its_budget_is_spent(workspace):
    arguments = [*TRAIN, "recipe.yaml", "hooks.checkpoint.every=1", "--nproc=2", "--max-restarts=2"]
    with Job(
        [*arguments, "hooks.fault_injection={kind: kill, rank: 1, step: 3, once: false}"],
        workspace.folder,
    ) as job:
        assert job.wait() == 1
        assert re.findall(r"killed by SIGKILL|Restart \d|error", job.output) == [
            *[
                "killed by SIGKILL",
                "Restart 1",
                "killed by SIGKILL",
                "Restart 2",
                "error",
                "killed by SIGKILL",
            ]
        ]
    assert read_status(workspace.folder / "run") == {
        "state": "failed",
        "step": 3,
        "reason": "rank 1 was killed by SIGKILL.",
    }


def test_under_torchrun_the_first_cause_shows_once_and_the_restart_finishes(workspace):
    arguments = [ROOT / "scripts/torchrun-node", "recipe.yaml", "hooks.checkpoint.every=2"]
    with Job(
        [*arguments, "hooks.fault_injection={kind: raise, rank: 1, step: 4}"],
        workspace.folder,
        NPROC="2",
    ) as job:
        assert job.wait() == 0
        assert job.output.count("hook 'fault_injection' failed in on_forward_start on rank 1") == 1
        assert "by peer" not in job.output
    assert losses(workspace.folder / "run") == losses(workspace.fit(layout=DP2)[0].result.directory)


def test_a_short_soak(tmp_path):
    with Job(
        [sys.executable, ROOT / "benchmarks/soak.py", "--kills=4", "--seed=1"], tmp_path
    ) as job:
        assert job.wait(280) == 0
        assert job.output.count("each step once") == 2


def test_a_run_that_comes_back_on_three_ranks_keeps_its_batch_of_eight(workspace):
    settings = {"run_dir": workspace.folder / "run", "hooks.exit_conditions.interval": 2}
    workspace.fit(settings, layout=DP2)
    outcome, (expected,) = workspace.fit(settings, layout=(3, {}))[0], workspace.fit()
    assert outcome.column("samples") == [8, 16, 24, 32]
    for name in ("loss", "grad_norm"):
        assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-4)


class SlowLastStage(Hook):
    after = "stragglers"

    def on_forward_start(self, event):
        time.sleep(0.3 if event.run.ranks.pp_rank else 0.1)


def test_a_straggler_is_named_and_a_heavier_stage_is_not(workspace):
    watching = {"window": 2, "patience": 2, "threshold": 2, "stop": True}
    settings = {"hooks.stragglers": watching, "train": {"train_iters": 9, "global_batch_size": 4}}
    slow = fault("slow", step=5, steps=9, delay=0.6)
    outcome = workspace.fit(settings, slow, layout=PP2_DP2, hooks=[SlowLastStage()])[0]
    assert (outcome.result.state, outcome.result.step) == ("interrupted", 8)
    assert re.match(
        r"rank 1 takes [\d.]+ times as long as its stage's others", outcome.result.reason
    )
    assert outcome.column("straggler/rank")[2:] == [1, 1]


class PoisonsACopy(Probe):
    def on_backward_end(self, event):
        if event.step == 2 and event.run.ranks.tp_rank == 1:
            event.run.parameters("*final_layernorm*").popitem()[1].main_grad[0] = float("inf")


@pytest.mark.parametrize(
    ("settings", "hooks"), [(fault("nan", step=2), []), ({}, [PoisonsACopy()])]
)
def test_a_nan_on_any_tensor_parallel_rank_skips_one_update(workspace, settings, hooks):
    for outcome in workspace.fit(settings, layout=TP2, hooks=[*hooks, EventRecorder()]):
        assert outcome.hooks[-1].values("UpdateSkipped", "step") == [2]
