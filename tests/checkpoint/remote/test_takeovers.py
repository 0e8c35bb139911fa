"""Two jobs on one remote run."""

import functools

import pytest
from forks import run_forked
from support import command

from megatron_bridge import InputError
from megatron_bridge.checkpoint import listing
from megatron_bridge.storage.journal import newest_entry
from megatron_bridge.storage.locations import locate
from megatron_bridge.storage.object_store import ObjectStore
from megatron_bridge.testing import Interrupt
from megatron_bridge.training import lifecycle

SETTINGS = {"train.train_iters": 4, "model.num_layers": 1, "hooks.checkpoint.every": 1}

IS_TAKEN_OVER = """
import os
from pathlib import Path
from megatron_bridge import Hook
from megatron_bridge.checkpoint.remote.run_folder import open_run_folder

class IsTakenOver(Hook):
    def on_step_start(self, event):
        if event.step == 2 and not Path("failed").exists():
            Path("failed").touch()
            raise RuntimeError("a failure that is restarted")
        if event.step == 3:
            other = open_run_folder(event.run.recipe.model_copy(update={"run_dir": Path("other")}))
            other.claim()
            other.take_over(["another launcher"])
            os._exit(1)  # before it can notice, as when its watchdog ends it
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
def test_a_restart_does_not_take_the_run_back(workspace, bucket, launcher):
    workspace.write("taken.py", IS_TAKEN_OVER)
    arguments = ["train", "recipe.yaml", f"remote_dir={bucket}/run"]
    arguments += [f"{key}={value}" for key, value in SETTINGS.items()]
    arguments += ["hooks.checkpoint.background=false", "hooks.taken.type=taken.py:IsTakenOver"]
    if launcher == "ours":
        errors = command(*arguments, "--max-restarts=3", cwd=workspace.folder).stderr
    else:  # its variable, and one parent for all attempts, without its slow start
        attempt = functools.partial(run_forked, "megatron_bridge", arguments, workspace.folder)
        errors = "".join(attempt(TORCHELASTIC_RUN_ID="none").stderr for _ in range(3))
    assert "Resuming from" in errors  # the first restart
    assert errors.count("so this one is not restarted") == 1
    assert newest_entry(ObjectStore(f"{bucket}/run")).launchers == ("another launcher",)
    assert command(*arguments[:-1], cwd=workspace.folder).returncode == 0


@pytest.mark.parametrize("home", ["run_dir", "remote_dir"])
def test_a_checkpoint_that_appears_after_the_plan_is_checked_too(
    workspace, bucket, home, monkeypatch
):
    place = {home: f"{bucket}/run" if home == "remote_dir" else workspace.folder / "both"}
    fit = lifecycle.fit

    def after_another_job(*arguments):
        monkeypatch.setattr(lifecycle, "fit", fit)
        workspace.fit(SETTINGS, place, hooks=[Interrupt(at=1)])
        return fit(*arguments)

    monkeypatch.setattr(lifecycle, "fit", after_another_job)
    with pytest.raises(InputError, match="seed: 1234 -> 99"):
        workspace.fit(SETTINGS, place, {"seed": 99})
    assert [path.name for path in listing.committed(locate(place[home]))] == ["step_00000001"]


def test_an_upload_that_lands_during_a_takeover_does_not_stop_it(workspace, bucket, monkeypatch):
    remote = {"remote_dir": f"{bucket}/run"}
    workspace.fit(SETTINGS, remote, hooks=[Interrupt(at=1)])
    describe, late = ObjectStore.describe, []

    def then_replaced(store, key):
        found = describe(store, key)
        if key.endswith("/metrics.jsonl") and not late:
            late.append(store.write(key, store.read(key) + b'{"step": 2, "loss": 0}\n'))
        return found

    monkeypatch.setattr(ObjectStore, "describe", then_replaced)
    assert workspace.fit(SETTINGS, remote)[0].column("step") == [1, 2, 3, 4]
    assert late
