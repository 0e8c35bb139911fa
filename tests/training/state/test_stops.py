"""A stop or a kill leaves the future of a run as it was."""

import json
import shutil

import pytest
import torch
from support import Probe, in_one_launch, read_tensors, same_weights, saved_steps

from megatron_bridge import Hook, HookError, SaveError
from megatron_bridge.testing import EventRecorder, Interrupt
from megatron_bridge.training.state import final_export

SMALL = {"model.num_layers": 1, "train": {"train_iters": 8, "micro_batch_size": 4}}


@pytest.fixture
def here(workspace):
    return {"run_dir": workspace.folder / "one-run"}


class Stops(Hook):
    """As a stop file does: for good, and with a save of its own."""

    at: int

    def on_step_end(self, event):
        if event.step == self.at:
            event.run.request_stop("enough")
            event.run.request_save(background=False)


class Crashes(Hook):
    at: int
    after_rollbacks: int = 0

    def on_step_start(self, event):
        assert (event.step, len(event.run.rollbacks)) != (self.at, self.after_rollbacks)


def assert_unbroken(workspace, here, settings, hooks, breaker):
    """Returns the unbroken run, which the broken and resumed one equals."""
    (unbroken,) = workspace.fit(SMALL, settings, hooks=hooks())
    if isinstance(breaker, Crashes):
        with pytest.raises(HookError, match="crashes"):
            workspace.fit(SMALL, settings, here, hooks=[*hooks(), breaker])
    else:
        workspace.fit(SMALL, settings, here, hooks=[*hooks(), breaker])
    (resumed,) = workspace.fit(SMALL, settings, here, hooks=hooks())
    lines = resumed.history
    if isinstance(breaker, Stops):  # a stop for good evaluates
        lines[breaker.at - 1].pop("val/loss", None)
    assert lines == unbroken.history
    assert (resumed.result.state, resumed.result.step) == (
        unbroken.result.state,
        unbroken.result.step,
    )
    assert same_weights(read_tensors(resumed.checkpoint()), read_tensors(unbroken.checkpoint()))
    assert rollbacks_of(resumed) == rollbacks_of(unbroken)
    assert tags_of(resumed) == tags_of(unbroken)
    return unbroken


def manifest_of(path):
    return json.loads((path / "manifest.json").read_text())


def rollbacks_of(outcome):
    records = manifest_of(outcome.checkpoint())["rollbacks"]
    return [(each["from_step"], each["to_step"], *each["skipped"]) for each in records]


def tags_of(outcome):
    paths = (outcome.result.directory / "checkpoints").glob("step_????????")
    return {path.name: tags for path in paths if (tags := manifest_of(path)["tags"])}


REQUESTS = {
    "stop": lambda run: run.request_stop("asked"),
    "requeue": lambda run: run.request_stop("asked", requeue=True),
    "save": lambda run: run.request_save(tag="asked"),
    "evaluate": lambda run: run.request_eval(),
    "roll back": lambda run: run.request_rollback("asked", before=3),
    "log": lambda run: (run.log("late", 0.1), run.log("worst", torch.inf, reduce="max")),
}


class AsksOnce(Hook):
    what: str
    handler: str = "on_metrics_ready"

    def ask(self, event):
        run = event.run
        is_mine = event.handler == self.handler and run.ranks.rank == run.ranks.world_size - 1
        if is_mine and event.step == 4 and not run.rollbacks:
            REQUESTS[self.what](run)

    on_metrics_ready = on_checkpoint_saved = ask


@pytest.mark.parametrize(
    ("what", "handler", "breaker"),
    [
        *((what, "on_metrics_ready", Interrupt(at=4)) for what in REQUESTS),
        ("stop", "on_metrics_ready", Crashes(at=5)),
        ("stop", "on_metrics_ready", Stops(at=4)),
        ("roll back", "on_metrics_ready", Stops(at=4)),
        ("log", "on_checkpoint_saved", Interrupt(at=4)),
        ("stop", "on_checkpoint_saved", Interrupt(at=4)),
        ("save", "on_checkpoint_saved", Crashes(at=5)),
    ],
)
def test_a_late_request_survives(workspace, here, what, handler, breaker):
    settings = {
        "data.valid": workspace.text_of(2),
        "hooks.checkpoint": {"every": 2, "background": False},
    }
    unbroken = assert_unbroken(
        workspace, here, settings, lambda: [AsksOnce(what=what, handler=handler)], breaker
    )
    fifth = unbroken.metrics[4]
    assert {
        "stop": (unbroken.result.state, unbroken.result.step) == ("stopped", 5),
        "requeue": (unbroken.result.state, unbroken.result.step) == ("interrupted", 5),
        "save": tags_of(unbroken) == {"step_00000005": ["asked"]},
        "evaluate": "val/loss" in fifth,
        "roll back": rollbacks_of(unbroken) == [(5, 2, 16, 40)],
        "log": fifth.get("late") == 0.1 and fifth["worst"] is None,
    }[what]


@pytest.mark.engine
def test_the_late_request_of_one_rank_survives_on_another_number_of_ranks(workspace, here):
    jobs = {"first": (workspace.recipe(SMALL, here), [AsksOnce(what="stop"), Interrupt(at=4)])}
    assert in_one_launch(jobs, 2)[0]["first"].result.step == 4
    result = workspace.fit(SMALL, here)[0].result
    assert (result.state, result.step, result.reason) == ("stopped", 5, "asked (asks_once, rank 1)")


def test_a_hook_that_keeps_asking_to_stop_does_not_stop_the_next_job(workspace, here):
    class Insists(Hook):
        def on_metrics_ready(self, event):
            event.run.request_stop("soon", requeue=True)

    assert workspace.fit(SMALL, here, hooks=[Insists()])[0].result.step == 2
    assert workspace.fit(SMALL, here)[0].result.state == "finished"


def test_an_interruption_wakes_no_hook_that_is_not_due(workspace, here):
    class EveryFourth(Hook):
        every = 4

        def on_metrics_ready(self, event):
            event.run.log("mark", event.step)

    unbroken = assert_unbroken(workspace, here, {}, lambda: [EveryFourth()], Interrupt(at=2))
    assert unbroken.column("mark") == [4]


class BadData(Hook):
    def on_loss_computed(self, event):
        if event.step in (8, 9) and not event.run.rollbacks:
            event.add_loss("bad", event.logsumexp * torch.nan)


@pytest.mark.parametrize("breaker", [Interrupt(at=6), Stops(at=6)], ids=["interrupted", "stopped"])
def test_a_rollback_ignores_the_checkpoint_of_a_stop(workspace, here, breaker):
    hooks = {"spike_guard": {"patience": 2}, "checkpoint": {"every": 4, "keep": 2}}
    settings = {"hooks": hooks, "train.train_iters": 10}
    unbroken = assert_unbroken(workspace, here, settings, lambda: [BadData()], breaker)
    assert rollbacks_of(unbroken) == [(9, 4, 32, 72)]


class GoesBack(Hook):
    at: int

    def on_step_end(self, event):
        if event.step == self.at and not event.run.rollbacks:
            event.run.request_rollback("planned", before=4)


@pytest.mark.parametrize(
    ("background", "at", "breaker", "target"),
    [
        (True, 7, Interrupt(at=6), 3),
        (True, 8, Interrupt(at=6), 6),
        (False, 7, Interrupt(at=6), 6),
        (True, 8, Crashes(at=7), 6),
        (True, 5, Interrupt(at=4), 3),
    ],
)
def test_pruning_leaves_a_rollback_the_same_choice(
    workspace, here, background, at, breaker, target
):
    settings = {"hooks.checkpoint": {"every": 3, "keep": 1, "background": background}}
    unbroken = assert_unbroken(workspace, here, settings, lambda: [GoesBack(at=at)], breaker)
    assert rollbacks_of(unbroken)[0][:2] == (at, target)


class Learns(Hook):
    """Its state outlasts a rollback, and steers what follows."""

    rewinds = False
    _steps: torch.Tensor = torch.zeros(())

    def on_gradients_ready(self, event):
        self._steps = self._steps + 1
        for tensor in event.run.parameter_state("steps").values():
            tensor += 1
        event.run.log("steps_ever", self._steps)

    def state_dict(self):
        return {"steps": self._steps}

    def load_state_dict(self, state):
        self._steps = state["steps"]


@pytest.mark.parametrize("breaker", [Interrupt(at=5), Crashes(at=4, after_rollbacks=1)])
def test_what_outlasts_a_rollback_also_outlasts_a_stop_straight_after_it(workspace, here, breaker):
    settings = {"hooks.checkpoint": {"every": 3, "background": False}}
    hooks = lambda: [GoesBack(at=5), Learns()]  # noqa: E731
    unbroken = assert_unbroken(workspace, here, settings, hooks, breaker)
    assert unbroken.column("steps_ever") == [1, 2, 3, 6, 7, 8, 9, 10]


def test_the_evaluation_of_a_stop_counts_neither_for_patience_nor_as_the_best(workspace, here):
    class Scores(Hook):
        def on_eval_start(self, event):
            event.run.log("score", {2: 5, 3: 1, 4: 4, 6: 4, 8: 4}[event.run.progress.step])

    hooks = {
        "evaluation": {"every": 2},
        "early_stopping": {"metric": "val/score", "patience": 2},
        "checkpoint": {"keep": 1, "best": "val/score"},
    }
    settings = {"data.valid": workspace.text_of(2), "hooks": hooks, "train.train_iters": 10}
    workspace.fit(SMALL, settings, here, hooks=[Scores(), Stops(at=3)])
    (resumed,) = workspace.fit(SMALL, settings, here, hooks=[Scores()])
    assert (resumed.result.state, resumed.result.step) == ("stopped", 8)
    assert saved_steps(here["run_dir"]) == "3 4 8"


def test_a_stop_for_good_during_an_interruption_gets_its_last_evaluation(workspace):
    class StopsAfterValidation(Hook):
        def on_eval_end(self, event):
            event.run.request_stop("good enough")

    data = {"valid": workspace.text_of(2), "test": workspace.text_of(3, "test.txt")}
    settings = {"data": data, "hooks.evaluation.every": 2}
    unbroken, interrupted = (
        workspace.fit(SMALL, settings, hooks=[StopsAfterValidation(), *more, EventRecorder()])[0]
        for more in ([], [Interrupt(at=2)])
    )
    assert "test/loss" in unbroken.metrics[-1]
    assert interrupted.history == unbroken.history
    assert interrupted.hooks[-1].values("LastStep", "state") == ["interrupted", "stopped"]


class ExportsOnce(Hook):
    out: str

    def on_step_end(self, event):
        if event.step == 1:
            event.run.export_at_end(event.run.directory / self.out, format="megatron")


@pytest.mark.slow
def test_an_export_that_was_asked_for_survives_but_leaves_no_copied_run(workspace, here, notices):
    outside = workspace.folder / "outside"
    hooks = {"a": ExportsOnce(out="inside"), "b": ExportsOnce(out=str(outside))}
    workspace.fit(SMALL, here, hooks=[*hooks.values(), Interrupt(at=2)])
    copy = shutil.copytree(here["run_dir"], workspace.folder / "copy")
    workspace.fit(SMALL, {"run_dir": copy})
    assert (copy / "inside").exists()
    assert not outside.exists()
    assert "is outside the run, which has been moved or copied" in notices.text
    workspace.fit(SMALL, here)
    assert outside.exists()


@pytest.mark.slow
def test_an_export_that_was_cut_short_is_made_by_the_next_job(workspace, here, monkeypatch):
    settings = here | {"hooks.export.format": "megatron"}
    with monkeypatch.context() as patch:
        patch.setattr(final_export, "write_export", None)
        with pytest.raises(SaveError):
            workspace.fit(SMALL, settings)
    assert workspace.fit(SMALL, settings)[0].result.state == "finished"
    assert (here["run_dir"] / "export").exists()


class SeesRollbacks(Probe):
    def on_checkpoint_loaded(self, event):
        self._seen.append(len(event.run.rollbacks))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("status.json", None),
        ("status.json", '{"state": "finished"}'),
        ("status.json", '{"state": "finished", "step": "8"}'),
        ("status.json", "[" * 100_000),
        ("rollbacks.json", "[{"),
        ("rollbacks.json", None),
        ("recipe.yaml", "\0"),
        ("history.jsonl", "\0"),
        ("retention.json", "{}"),
        (".lock", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_no_side_file_blocks_a_resume(workspace, shared_workspace, here, name, content):
    settings = {"hooks.checkpoint.every": 3, "train.train_iters": 6}
    folder = shared_workspace.folder / "rolled-back"
    if not folder.exists():
        hooks = [GoesBack(at=5), Interrupt(at=5)]
        shared_workspace.fit(SMALL, settings, {"run_dir": folder}, hooks=hooks)
    path = shutil.copytree(folder, here["run_dir"]) / name
    path.unlink()
    if content is not None:
        path.write_text(content)
    (resumed,) = workspace.fit(SMALL, settings, here, hooks=[SeesRollbacks()])
    assert (resumed.result.state, resumed.seen) == ("finished", [1])
    assert rollbacks_of(resumed) == [(5, 3, 24, 40)]
