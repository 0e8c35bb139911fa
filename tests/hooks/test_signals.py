"""`megatron-hooks signal`, and the hook that follows it."""

import json
from typing import Any

import pytest
from jobs import wait_until
from support import DP2, Probe, saved_steps
from typer.testing import CliRunner

from megatron_bridge import Hook, InputError, hooks
from megatron_bridge.checkpoint.run_folder import read_status
from megatron_bridge.cli import app
from megatron_bridge.config.recipe import home_of
from megatron_bridge.planning.hook_setup import build_hooks
from megatron_bridge.storage import mailbox
from megatron_bridge.storage.locations import locate
from megatron_bridge.storage.mailbox import Mailbox, Signal
from megatron_bridge.storage.object_store import ObjectStore

SMALL = {"model.num_layers": 1, "train.train_iters": 6, "hooks.checkpoint": False}


def send(*arguments):
    result = CliRunner().invoke(app, ["signal", *map(str, arguments)])
    return result.exit_code, result.output


class Operator(Probe):
    """Runs the command during these steps."""

    plan: dict[int, str]

    def on_step_start(self, event):
        run = event.run
        if run.ranks.is_main and event.step in self.plan:
            home = run.recipe.remote_dir or run.directory
            self._seen.append(send(home, *self.plan[event.step].split()))
            if self._seen[-1][0] == 0:  # the job notes a signal just after it has answered
                wait_until(lambda: any(each.taken for each in run.hooks["signals"]._listeners), 20)


def test_each_signal_is_followed_once_by_all_ranks_and_the_run_goes_on(workspace):
    settings = SMALL | {"run_dir": workspace.folder / "run", "data.valid": workspace.text_of(4)}
    operator = Operator(plan={1: "save --tag fork", 2: "evaluate", 4: "stop"})
    first, second = workspace.fit(settings, layout=DP2, hooks=[operator])
    assert [status for status, _ in first.seen] == [0, 0, 0]
    assert {(each.result.state, each.result.step) for each in (first, second)} == {("stopped", 4)}
    assert [line["step"] for line in first.metrics if "val/loss" in line] == [2, 4]
    assert json.loads((first.checkpoint(1) / "manifest.json").read_text())["tags"] == ["fork"]
    assert list((settings["run_dir"] / "signals").iterdir()) == []
    assert workspace.fit(settings)[0].result.state == "finished"
    assert saved_steps(settings["run_dir"]) == "1 4"


class RollsBackOnce(Probe):
    def on_step_end(self, event):
        if event.step == 3 and not event.run.rollbacks:
            event.run.request_rollback("a test asked")


@pytest.mark.parametrize(
    ("signal", "state", "tags", "validated"),
    [
        ("save --tag fork", "finished", ["fork"], [6]),
        ("stop --tag fork", "stopped", ["fork"], []),
        ("evaluate", "finished", [], [3, 6]),
    ],
)
def test_a_signal_outlasts_a_rollback_in_its_step(workspace, signal, state, tags, validated):
    class Once(Operator):
        def on_step_start(self, event):
            if not event.run.rollbacks:
                super().on_step_start(event)

    settings = {"hooks.checkpoint": {"every": 2, "keep": None}, "data.valid": workspace.text_of(4)}
    (outcome,) = workspace.fit(SMALL | settings, hooks=[Once(plan={3: signal}), RollsBackOnce()])
    assert outcome.result.state == state
    assert json.loads((outcome.checkpoint(2) / "manifest.json").read_text())["tags"] == tags
    assert [line["step"] for line in outcome.metrics if "val/loss" in line] == validated


def test_a_signal_that_no_job_follows_is_an_error_and_never_reaches_the_next(workspace):
    folder = workspace.folder / "run"
    assert "holds no run" in send(folder, "stop")[1]
    assert "--tag names the checkpoint of save or stop" in send(folder, "evaluate", "--tag=a")[1]
    workspace.write("run/status.json", '{"state": "interrupted", "step": 3}')
    assert "is not running: its state is interrupted, at step 3" in send(folder, "stop")[1]
    with pytest.raises(InputError, match=r"took the signal within 0\.1 s, so it is withdrawn"):
        Mailbox(folder).send(Signal("stop"), timeout=0.1)
    workspace.write("run/signals/1-a.json", '{"action": "stop"}')  # its command was killed
    (outcome,) = workspace.fit(SMALL, {"run_dir": folder}, hooks=[Operator(plan={1: "evaluate"})])
    assert outcome.result.state == "finished"
    ((status, output),) = outcome.seen
    assert status == 2
    assert "refused the signal: it has no validation data" in output


class Outage(Operator):
    """Stops the store in the first step, until the hook has noticed."""

    server: Any
    notices: Any

    def on_step_start(self, event):
        if event.step == 1:
            wait_until(lambda: read_status(home_of(event.run.recipe)), 20)
            self.server.stop()
            wait_until(lambda: "Cannot look for signals" in self.notices.text, 20)
            self.server.start()
        super().on_step_start(event)


def test_through_a_store_and_after_its_outage(workspace, bucket, s3_server, notices, monkeypatch):
    monkeypatch.setattr(mailbox, "_STORE_PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr(mailbox, "_STORE_POLL_SECONDS", 0.1)
    operator = Outage(plan={2: "save", 3: "stop"}, server=s3_server, notices=notices)
    (outcome,) = workspace.fit(SMALL, {"remote_dir": f"{bucket}/run"}, hooks=[operator])
    assert [status for status, _ in outcome.seen] == [0, 0]
    assert (outcome.result.state, outcome.result.step) == ("stopped", 3)
    saved = (locate(f"{bucket}/run") / "checkpoints").iterdir()
    assert [each.name for each in saved] == ["step_00000002", "step_00000003"]
    assert ObjectStore(bucket).objects("run/signals") == []
    assert "is not running: its state is stopped" in send(f"{bucket}/run", "save")[1]


def test_a_users_hook_keeps_the_name(workspace):
    class Signals(Hook):
        pass

    by_type = {"hooks.signals.type": f"{workspace.write('own.py', OWN)}:Own"}
    for built in (
        build_hooks(workspace.recipe(), [Signals()]),
        build_hooks(workspace.recipe(by_type), ()),
    ):
        assert not isinstance(built["signals"], hooks.Signals)
        assert isinstance(built["signals_2"], hooks.Signals)
    assert "signals" not in build_hooks(workspace.recipe({"hooks.signals": False}), ())


OWN = "from megatron_bridge import Hook\nclass Own(Hook): pass"
