"""A job changes only a folder that is still its own, and says so when the disk is full."""

import errno
import fcntl
import functools
import os
import shutil
import subprocess

import pytest
from support import DP2, command, on_ranks, read_status, saved_steps

from megatron_bridge import Hook, InputError, Trainer
from megatron_bridge.checkpoint import ownership
from megatron_bridge.testing import EventRecorder, Interrupt

SMALL = {"model.num_layers": 1, "train": {"train_iters": 6, "micro_batch_size": 4}}
SAVING = {"hooks.checkpoint": {"every": 1, "keep": 1}}


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture(scope="module")
def other_run(shared_workspace):
    keeps_all = {"hooks.checkpoint": {"every": 1, "keep": None}}
    return shared_workspace.reference(SMALL, keeps_all).result.directory


def replace_folder(folder, other_run):
    folder.rename(folder.with_name("moved"))
    shutil.copytree(other_run, folder)


class LosesTheFolder(Hook):
    other_run: object

    def on_step_end(self, event):
        if event.step == 3 and event.run.ranks.is_main:
            replace_folder(event.run.directory, self.other_run)
            (event.run.directory / "notes.txt").write_text("from the old job")


@pytest.mark.parametrize("layout", [(1, {}), pytest.param(DP2, marks=pytest.mark.slow)])
def test_a_job_whose_folder_was_replaced_fails_and_touches_nothing(workspace, other_run, layout):
    here = {"run_dir": workspace.folder / "run", "hooks.export.format": "megatron"}
    with pytest.raises(InputError, match="is not this job's folder any more"):
        workspace.fit(
            SMALL, SAVING, here, layout=layout, hooks=[LosesTheFolder(other_run=other_run)]
        )
    assert contents(here["run_dir"]) == contents(other_run)


def test_a_save_under_way_commits_nothing_in_a_replaced_folder(workspace, other_run, monkeypatch):
    recipe = workspace.recipe(SMALL, {"hooks.checkpoint": {"every": 2, "background": False}})
    fsync = os.fsync

    def replace_once_the_data_is_written(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".bin"):
            monkeypatch.undo()
            replace_folder(recipe.run_dir, other_run)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", replace_once_the_data_is_written)
    with pytest.raises(InputError, match="is not this job's folder any more"):
        Trainer(recipe).fit()
    assert contents(recipe.run_dir) == contents(other_run)


def test_a_deleted_folder_is_not_made_again(workspace):
    class Deletes(Hook):
        def on_step_end(self, event):
            shutil.rmtree(event.run.directory)

    recipe = workspace.recipe(SMALL, SAVING)
    with pytest.raises(InputError, match="moved or deleted"):
        Trainer(recipe, [Deletes()]).fit()
    assert not recipe.run_dir.exists()


def test_without_working_locks_the_later_job_takes_over(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    first, second = ownership.Ownership(tmp_path), ownership.Ownership(tmp_path)
    for each in first, second:
        assert each.lock() is None
        each.write_mark()
    assert (first.is_lost(), second.is_lost()) == (True, False)
    first.release()
    second.release()


def fit_in_own_folder(recipe, placement):
    ownership._VISIBILITY_SECONDS = 0.2
    mine = recipe.model_copy(update={"run_dir": recipe.run_dir / f"node{placement.rank}"})
    with pytest.raises(InputError) as caught:
        Trainer(mine, [recorder := EventRecorder()], placement=placement).fit()
    return str(caught.value), recorder.names("Setup")


def test_ranks_without_a_shared_folder_fail_before_anything_is_built(workspace):
    recipe = workspace.recipe(SMALL)
    first, second = on_ranks(functools.partial(fit_in_own_folder, recipe), 2)
    assert first == second
    assert first[0].startswith("rank 1 on ")
    assert "does not see the same" in first[0]
    assert first[1] == []
    assert not recipe.run_dir.exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_link_in_the_folder_redirects_a_write(workspace, link):
    here = {"run_dir": workspace.folder / "run"}
    workspace.fit(SMALL, SAVING, here, hooks=[Interrupt(at=2)])
    outside = workspace.write("outside/precious", "precious").parent
    for name in (
        ".lock",
        ".owner",
        "retention.json",
        "status.json",
        "recipe.yaml",
        "rollbacks.json",
    ):
        (here["run_dir"] / name).unlink(missing_ok=True)
        link(outside / "precious", here["run_dir"] / name)
    for name in ("failures", "faults", "checkpoints/step_00000003.partial"):
        os.symlink(outside, here["run_dir"] / name)
    fault = {"hooks.fault_injection": {"kind": "raise", "step": 4}}
    with pytest.raises(RuntimeError, match="a fault that the recipe asked for"):
        workspace.fit(SMALL, SAVING, here, fault)
    assert contents(outside) == {"precious": b"precious"}
    assert read_status(here["run_dir"])["state"] == "failed"


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (disk / "ballast").write_bytes(bytes(4 << 20))


class FillsTheDisk(Hook):
    def on_step_start(self, event):
        if event.step == 3 and event.run.ranks.is_main:
            fill(event.run.directory.parent)


@pytest.mark.slow
def test_a_full_disk_gives_one_message_and_the_run_resumes(workspace, small_disk):
    run_dir = small_disk / "run"
    arguments = ["train", workspace.file, f"run_dir={run_dir}", "model.num_layers=1"]
    arguments.append("train.train_iters=40")

    def assert_one_message(*more):
        finished = command(*arguments, *more)
        assert finished.returncode == 2
        assert finished.stderr.splitlines()[-1].startswith("error: the disk is full: cannot write")
        assert finished.stderr.count("error:") == 1
        assert "Traceback" not in finished.stderr

    fill(small_disk)
    assert_one_message()
    assert not run_dir.exists()
    (small_disk / "ballast").unlink()
    assert command(*arguments, "hooks.exit_conditions.interval=2").returncode == 0
    assert_one_message(f"hooks.fills.type={__name__}:FillsTheDisk", "--nproc=2")
    status = read_status(run_dir)
    assert (status["state"], status["reason"][:16]) == ("failed", "the disk is full")
    assert status["step"] > 2
    assert_one_message()
    (small_disk / "ballast").unlink()
    assert command(*arguments, "hooks.exit_conditions.interval=3").returncode == 0
    assert saved_steps(run_dir) == "2 3"
