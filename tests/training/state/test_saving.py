"""When checkpoints are written, which are kept, and what happens when a write goes wrong."""

import collections
import functools
import json
import os
import resource
import signal
import threading
import time

import pytest
import torch
from support import (
    DP2,
    Probe,
    command,
    fit,
    flip_a_byte,
    on_ranks,
    read_metrics,
    read_status,
    read_tensors,
    same_weights,
    saved_steps,
)

from megatron_bridge import Hook, InputError, SaveError, Trainer, evaluate_checkpoint
from megatron_bridge.checkpoint import commit, writing
from megatron_bridge.launch.local import RankError
from megatron_bridge.testing import EventRecorder, Interrupt

SMALL = {"model.num_layers": 1, "train": {"train_iters": 10, "micro_batch_size": 8}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "10"),
        ({"every": 2}, "6 8 10"),
        ({"every": 3, "keep": None, "background": False}, "3 6 9 10"),
        ({"every": "30 samples", "keep": None}, "4 8 10"),
        ({"every": "0.5k tokens", "keep": None}, "4 8 10"),
        ({"every": "2 epochs", "keep": None}, "5 10"),
        ({"every": "0.000001 min", "keep": 2}, "9 10"),
        ({"every": 1, "keep": 1, "keep_every": 4}, "4 8 10"),
        ({"every": 3, "keep": 1, "keep_every": "40 samples"}, "6 10"),
    ],
)
def test_cadence_and_pruning(workspace, options, expected):
    settings = {"hooks.checkpoint": options, "data.train": workspace.text_of(20)}
    (outcome,) = workspace.fit(SMALL, settings, hooks=[recorder := EventRecorder()])
    assert saved_steps(outcome.result.directory) == expected
    announced = recorder.values("CheckpointSaved", "step")
    assert announced == sorted(set(announced))
    assert set(map(int, expected.split())) <= set(announced)


class Scores(Hook):
    def on_eval_start(self, event):
        event.run.log("score", {2: 5, 4: 9, 6: 1, 8: 7, 10: 3}[event.run.progress.step])


@pytest.mark.parametrize(("mode", "expected"), [("min", "6 10"), ("max", "4 10")])
def test_the_best_is_saved_and_kept_across_a_resume(workspace, mode, expected):
    settings = {
        "run_dir": workspace.folder / "run",
        "data.valid": workspace.text_of(2),
        "hooks": {
            "evaluation": {"every": 2},
            "checkpoint": {"keep": 1, "best": "val/score", "best_mode": mode},
        },
    }
    workspace.fit(SMALL, settings, hooks=[Scores(), Interrupt(at=7)])
    workspace.fit(SMALL, settings, hooks=[Scores(), recorder := EventRecorder()])
    assert saved_steps(settings["run_dir"]) == expected
    assert recorder.values("CheckpointSaved", "step") == [10]


def test_a_misspelt_best_metric_is_pointed_out(workspace, notices):
    workspace.fit({"data.valid": workspace.text_of(2), "hooks.checkpoint.best": "val_loss"})
    assert "val_loss, which is no metric here. Did you mean val/loss?" in notices.text


class TagsOnOneRank(Probe):
    def on_forward_end(self, event):
        if event.step == 2 and event.run.ranks.rank == 1:
            event.run.request_save(tag="../before the switch")

    def on_train_end(self, event):
        self._seen += [(each.step, each.tags) for each in event.run.checkpoints]


@pytest.mark.slow
def test_one_rank_has_all_save_and_a_tag_outlives_keep(workspace):
    outcomes = workspace.fit(
        {"hooks.checkpoint": {"every": 3, "keep": 1}}, layout=DP2, hooks=[TagsOnOneRank()]
    )
    assert [outcome.seen for outcome in outcomes] == [[(2, ("../before the switch",)), (4, ())]] * 2
    assert saved_steps(outcomes[0].result.directory) == "2 4"
    sizes = [path.stat().st_size for path in outcomes[0].checkpoint().glob("*.bin")]
    assert len(sizes) == 2
    assert sum(sizes) == 12 * sum(
        t.numel() for t in read_tensors(outcomes[0].checkpoint(), "weights/").values()
    )
    assert min(sizes) > 0.45 * sum(sizes)


class Counts(Hook):
    _steps: list = []  # noqa: RUF012
    _total: torch.Tensor = torch.zeros(())

    def on_step_end(self, event):
        self._steps.append(event.step)
        self._total += event.loss

    def state_dict(self):
        return {"steps": self._steps, "total": self._total, "strided": torch.ones(1, 3)[:, 0]}

    def load_state_dict(self, state):
        self._steps, self._total = state["steps"], state["total"]


@pytest.mark.engine
def test_a_blocked_background_save_equals_a_synchronous_one(workspace, monkeypatch):
    class SavesOnce(Hook):
        background: bool

        def on_step_end(self, event):
            if event.step == 2:
                event.run.request_save(background=self.background)
            if event.step == 9 and self.background:
                assert not event.run.checkpoints
                gate.set()

    gate, write = threading.Event(), writing._write_pieces
    (expected,) = workspace.fit(
        SMALL, {"hooks.ema": True}, hooks=[Counts(), SavesOnce(background=False)]
    )
    monkeypatch.setattr(writing, "_write_pieces", lambda *each: gate.wait(60) and write(*each))
    (blocked,) = workspace.fit(
        SMALL, {"hooks.ema": True}, hooks=[Counts(), SavesOnce(background=True)]
    )
    assert same_weights(read_tensors(blocked.checkpoint(2)), read_tensors(expected.checkpoint(2)))
    manifest = json.loads((blocked.checkpoint(2) / "manifest.json").read_text())
    assert manifest["hooks"]["counts"]["steps"] == [1, 2]


class KilledWhileSaving(Hook):
    at: int

    def on_step_end(self, event):
        if event.step == self.at and event.run.ranks.is_main:  # with all the data written
            commit.write_index = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(("at", "left"), [(4, "2 4.partial"), (2, "2.partial")])
def test_a_kill_during_a_save_loses_no_checkpoint_even_with_keep_1(
    workspace, shared_workspace, at, left
):
    recipe = workspace.recipe({"hooks.checkpoint": {"every": 2, "keep": 1, "background": False}})
    with pytest.raises(RankError, match="rank 0 was killed by SIGKILL"):
        fit(recipe, [KilledWhileSaving(at=at)], nproc=2)
    assert saved_steps(recipe.run_dir) == left
    outcome = fit(recipe, [EventRecorder()], nproc=2)[0]
    assert outcome.hooks[0].values("StepStart", "step")[0] == at - 1
    assert outcome.history == shared_workspace.reference(layout=DP2).history
    assert saved_steps(recipe.run_dir) == "4"


class FillsTheDisk(Probe):
    at: int

    def on_step_end(self, event):
        if event.step == self.at and event.run.ranks.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        if event.step > self.at:
            time.sleep(0.1)  # a step that is long beside the write, as in a real run


def fit_until_the_save_fails(recipe, at, placement):
    with pytest.raises(SaveError) as caught:
        Trainer(
            recipe, [FillsTheDisk(at=at), recorder := EventRecorder()], placement=placement
        ).fit()
    return str(caught.value), recorder.values("StepEnd", "step")[-1]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [500, 4], ids=["in the background", "in the last save"])
def test_a_full_disk_on_one_rank_is_a_prompt_error_on_all(workspace, steps):
    settings = {"hooks.checkpoint": {"every": None, "keep": 1}, "train.train_iters": steps}
    recipe = workspace.recipe(settings)
    (before,) = fit(recipe, [Interrupt(at=2)])
    tensors = read_tensors(before.checkpoint())
    recipe = workspace.recipe(
        settings, {"run_dir": recipe.run_dir, "hooks.saves": {"type": f"{__name__}:SavesAtFour"}}
    )
    first, second = on_ranks(functools.partial(fit_until_the_save_fails, recipe, 4), 2)
    assert first == second
    assert "rank 1 could not write" in first[0]
    assert first[1] < 100
    assert read_status(recipe.run_dir)["reason"] == first[0]
    assert saved_steps(recipe.run_dir) == "2"
    assert same_weights(read_tensors(before.checkpoint()), tensors)


class SavesAtFour(Hook):
    def on_step_end(self, event):
        if event.step == 4:
            event.run.request_save()


def test_a_state_that_cannot_be_saved_is_refused_before_the_first_step(workspace):
    class Window(Hook):
        def state_dict(self):
            return {"recent": [collections.Counter()]}

        def load_state_dict(self, state): ...

    with pytest.raises(InputError, match=r"'window': state_dict\(\)\['recent'\]\[0\] is a Counter"):
        workspace.fit(hooks=[Window(), recorder := EventRecorder()])
    assert recorder.names("StepStart") == []


@pytest.fixture(scope="module")
def evaluated_run(shared_workspace):
    shared_workspace.write("mine.py", "from megatron_bridge import Hook\nclass Mine(Hook): ...")
    hooks = {"ema": {"decay": 0.5}, "checkpoint": {"every": 2}, "evaluation": {"every": 2}}
    hooks["mine"] = {"type": f"{shared_workspace.folder}/mine.py:Mine"}
    outcome = shared_workspace.fit(
        {"data.split": [99, 1], "hooks": hooks}, layout=(2, {"parallel.pp": 2})
    )[0]
    shared_workspace.write("mine.py", "raise SystemExit('a checkpoint made us import this')")
    return outcome.result.directory


def results(line):
    return {name: line[name] for name in ("step", "val/loss", "val/ema/loss")}


@pytest.mark.slow
def test_eval_repeats_the_runs_figures_in_another_layout_and_writes_nothing(evaluated_run):
    files = {path: path.stat().st_mtime_ns for path in evaluated_run.rglob("*")}
    lines = read_metrics(evaluated_run)
    finished = command("eval", evaluated_run, "parallel.tp=2", "device=cpu", "--nproc=2")
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == pytest.approx(results(lines[3]), rel=1e-5)
    older = evaluate_checkpoint(evaluated_run / "checkpoints/step_00000002")
    assert older == pytest.approx(results(lines[1]), rel=1e-5)
    assert files == {path: path.stat().st_mtime_ns for path in evaluated_run.rglob("*")}


def test_eval_with_the_ema_hook_named_still_reports_the_stored_average(evaluated_run):
    metrics = evaluate_checkpoint(evaluated_run, ["hooks.ema.decay=0.9"], weights="live")
    assert results(metrics) == pytest.approx(results(read_metrics(evaluated_run)[3]), rel=1e-5)


class Wraps(Hook):
    def on_model_built(self, event):
        event.patch("embedding.embedding_dropout", lambda _: torch.nn.Tanh())


@pytest.mark.slow
def test_a_patch_without_weights_cannot_be_forgotten(workspace):
    (outcome,) = workspace.fit({"data.split": [99, 1]}, hooks=[Wraps()])
    with pytest.raises(InputError, match=r"trained with a patch on embedding\.embedding_dropout"):
        evaluate_checkpoint(outcome.result.directory)
    metrics = evaluate_checkpoint(outcome.result.directory, hooks=[Wraps()])
    assert metrics["val/loss"] == outcome.result.metrics["val/loss"]


def test_eval_on_other_data_and_its_errors(evaluated_run, workspace):
    other = {"data.test": workspace.text_of(5), "data.train": "gone.txt"}
    assert evaluate_checkpoint(evaluated_run, other, split="test", weights="ema").keys() == {
        "step",
        "test/ema/loss",
    }
    with pytest.raises(InputError, match=r"no test data\. Give some, as in data\.test=FILE"):
        evaluate_checkpoint(evaluated_run, split="test")
    with pytest.raises(InputError, match="Did you mean ema"):
        evaluate_checkpoint(evaluated_run, weights="EMA")
    with pytest.raises(InputError, match="holds another model"):
        evaluate_checkpoint(evaluated_run, ["model.num_layers=2"])


def test_inspect_lists_checkpoints_and_finds_a_flipped_byte(workspace):
    (outcome,) = workspace.fit({"hooks.checkpoint.every": 2})
    folder = outcome.result.directory
    finished = command("inspect", folder, python=["-X", "importtime"])
    assert finished.returncode == 0
    assert " torch\n" not in finished.stderr
    status, _, *rows = finished.stdout.splitlines()
    assert "finished at step 4" in status
    assert [(row.split()[:3], row.split()[-1]) for row in rows] == [
        ([f"step_0000000{step}", str(8 * step), f"{outcome.metrics[step - 1]['loss']:.4f}"], "ok")
        for step in (2, 4)
    ]
    flip_a_byte(outcome.checkpoint(2) / "rank_00000.bin")
    finished = command("inspect", folder)
    assert finished.returncode == 1
    assert ["fails its checksum" in row for row in finished.stdout.splitlines()[2:]] == [
        True,
        False,
    ]
    assert command("inspect", outcome.checkpoint(4)).returncode == 0
    finished = command("inspect", workspace.folder)
    assert (finished.returncode, "holds no checkpoint" in finished.stderr) == (2, True)
