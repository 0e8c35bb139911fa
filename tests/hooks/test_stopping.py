"""Signals, exit conditions and early stopping."""

import os
import signal
import time

import pytest
import torch
from jobs import TRAIN, Job, paced, steps_done, wait_until
from support import DP2, PP2_DP2, read_status, saved_steps

from megatron_bridge import Hook, InputError
from megatron_bridge.hooks import ExitConditions
from megatron_bridge.testing import EventRecorder

BARE = {"hooks": {"checkpoint": False, "metrics_file": False}, "train.train_iters": 9}


class Signals(Hook):
    number: int

    def on_backward_start(self, event):
        if (event.step, event.microbatch, event.run.ranks.rank) == (3, 1, 2):
            os.kill(os.getpid(), self.number)

    def on_phase_start(self, event):
        if event.name == "save":
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_and_again_during_the_save_is_one_joint_save(workspace, number):
    outcomes = workspace.fit(BARE, layout=PP2_DP2, hooks=[Signals(number=number), EventRecorder()])
    for outcome in outcomes:
        assert outcome.hooks[-1].values("CheckpointSaved", "step") == [3]
    reason = f"{'Ctrl-C' if number == signal.SIGINT else number.name} (preemption, rank 2)"
    assert read_status(outcome.result.directory) == {
        "state": "interrupted",
        "step": 3,
        "reason": reason,
    }


def test_a_second_ctrl_c_ends_at_once_and_the_handlers_are_given_back(workspace):
    class Impatient(Hook):
        def on_forward_end(self, event):
            signal.raise_signal(signal.SIGINT)

    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        workspace.fit(
            {"run_dir": workspace.folder / "run"}, hooks=[Impatient(), recorder := EventRecorder()]
        )
    assert recorder.names("ForwardStart", "StepEnd") == ["ForwardStart"] * 2
    assert read_status(workspace.folder / "run")["state"] == "interrupted"
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


WORKER = """
import signal, subprocess
from megatron_bridge import Hook

class StartsAWorker(Hook):
    def on_train_start(self, event):
        deaf = lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._workers = [subprocess.Popen(["sleep", "600"], preexec_fn=f) for f in (None, deaf)]
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", ["every process", "Ctrl-C"])
def test_a_signal_to_the_whole_job_saves_and_leaves_nothing_running(workspace, target):
    worker = f"hooks.worker.type={workspace.write('worker.py', WORKER)}:StartsAWorker"
    arguments = ["recipe.yaml", "train.train_iters=999", paced(workspace), worker]
    with Job([*TRAIN, *arguments, "--nproc=2", "--max-restarts=2"], workspace.folder) as job:
        wait_until(lambda: steps_done(workspace.folder / "run"))
        if target == "Ctrl-C":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            job.send_to_all(signal.SIGTERM)
        assert job.wait() == 0
        assert "Traceback" not in job.output
    status = read_status(workspace.folder / "run")
    assert status["state"] == "interrupted"
    assert saved_steps(workspace.folder / "run") == str(status["step"])


@pytest.mark.slow
def test_ranks_do_not_outlive_a_killed_launcher(workspace):
    arguments = ["recipe.yaml", "train.train_iters=999", paced(workspace), "--nproc=2"]
    with Job([*TRAIN, *arguments], workspace.folder) as job:
        wait_until(lambda: steps_done(workspace.folder / "run"))
        job.process.kill()
        assert job.wait() == -signal.SIGKILL


def test_a_step_interval_interrupts_each_job_until_the_run_is_over(workspace):
    settings = {"run_dir": workspace.folder / "run", "hooks.exit_conditions.interval": 4}
    results = [workspace.fit(BARE, settings)[0].result for _ in range(3)]
    assert [(each.state, each.step) for each in results] == [
        ("interrupted", 4),
        ("interrupted", 8),
        ("finished", 9),
    ]


def test_a_stop_file_stops_the_run_until_it_is_removed(workspace):
    class Touches(Hook):
        def on_step_start(self, event):
            if event.step == 2:
                (event.run.directory / "STOP").touch()

    settings = {"run_dir": workspace.folder / "run"}
    for _ in range(2):
        result = workspace.fit(BARE, settings, hooks=[Touches()])[0].result
        assert (result.state, result.step, saved_steps(result.directory)) == ("stopped", 2, "2")
    assert "STOP exists; remove it to go on" in result.reason
    (result.directory / "STOP").unlink()
    assert workspace.fit(BARE, settings)[0].result.state == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("by", ["duration", "SLURM"])
def test_the_job_ends_before_its_time_is_up(workspace, monkeypatch, by):
    options = {"duration": "0.001 s"} if by == "duration" else {"slurm_margin": "1 h"}
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3000))
    assert workspace.fit(BARE)[0].result.state == "finished"
    for outcome in workspace.fit(BARE, {"hooks.exit_conditions": options}, layout=DP2):
        assert (outcome.result.state, outcome.result.step) == ("interrupted", 1)
    assert saved_steps(outcome.result.directory) == "1"


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [("4:05", 245), ("1:00:01", 3601), ("2-00:00:00", 172_800), ("UNLIMITED", float("inf"))],
)
def test_the_forms_of_squeues_time_left(workspace, monkeypatch, answer, seconds):
    workspace.write("squeue", f"#!/bin/sh\necho {answer}").chmod(0o755)
    monkeypatch.setenv("PATH", str(workspace.folder))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    assert ExitConditions().slurm_seconds_left() == seconds


class Scores(Hook):
    def on_eval_start(self, event):
        event.run.log("score", [1, 2, 1.5, 3, 3.05, 2, 3.09, 9, 9][event.run.progress.step - 1])


def test_an_early_stop_wins_over_an_interruption_at_the_same_step(workspace):
    hooks = {"early_stopping": {"patience": 1, "min_delta": 99}, "evaluation": {"every": 1}}
    settings = {"data.split": [99, 1], "hooks": hooks, "hooks.exit_conditions.interval": 2}
    result = workspace.fit(settings)[0].result
    assert (result.state, result.step) == ("stopped", 2)


def test_early_stopping_counts_across_a_resume(workspace):
    stopping = {"metric": "val/score", "mode": "max", "patience": 3, "min_delta": 0.1}
    hooks = {
        "early_stopping": stopping,
        "evaluation": {"every": 1},
        "exit_conditions": {"interval": 5},
    }
    settings = {
        "run_dir": workspace.folder / "run",
        "data.valid": workspace.text_of(2),
        "hooks": hooks,
    }
    first, second = (
        workspace.fit(settings, {"train.train_iters": 9}, hooks=[Scores()])[0].result
        for _ in range(2)
    )
    assert (first.step, second.step, second.state) == (5, 7, "stopped")
    assert second.reason == "val/score has not improved in 3 evaluations (early_stopping)"
    with pytest.raises(InputError, match="Did you mean val/loss"):
        workspace.fit({"data.split": [99, 1], "hooks.early_stopping.metric": "val_loss"})


@pytest.mark.parametrize("cooldown", [0, 1])
def test_reduce_on_plateau_follows_torchs_scheduler_across_resumes(workspace, cooldown):
    options = {"mode": "max", "factor": 0.5, "cooldown": cooldown}
    plateau = {"metric": "val/score", "patience": 1, "min_delta": 0.1, "min_scale": 0.1}
    hooks = {"reduce_on_plateau": plateau | options, "evaluation": {"every": 1}}
    settings = {
        "run_dir": workspace.folder / "run",
        "data.valid": workspace.text_of(2),
        "train.train_iters": 9,
        "model.num_layers": 1,
        "scheduler.lr_decay_style": "constant",
        "hooks": hooks | {"exit_conditions": {"interval": 3}},
    }
    for _ in range(3):
        (outcome,) = workspace.fit(settings, hooks=[Scores()])
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=3e-3), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, **options, patience=0, threshold=0.1, threshold_mode="abs", min_lr=3e-4
    )
    for score in outcome.column("val/score"):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(score)
    assert outcome.column("lr") == pytest.approx(rates)
    assert len(set(rates)) == (4 if cooldown else 5)
