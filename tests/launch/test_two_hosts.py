"""The `train` command on two hosts: with a shared folder, an object store, or a cut link."""

import random
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import object_store
import pytest
from forks import run_forked, start_fork_server
from hosts import two_hosts
from support import DP2, read_metrics, read_status, read_tensors, same_weights, saved_steps

pytestmark = pytest.mark.slow

SETTINGS = {"train.train_iters": 8, "model.num_layers": 1, "hooks.checkpoint.every": 2}
TIMEOUT = 5  # seconds. The watchdog then takes 4 more to collect the ranks' reports.

CUTS_THE_LINK = """
import subprocess
from pathlib import Path
from megatron_bridge import Hook

class CutsTheLink(Hook):
    def on_forward_end(self, event):
        if event.step == 5 and event.run.ranks.is_main and not Path("cut").exists():
            subprocess.run(["ip", "link", "set", "cable", "down"], check=True)
            Path("cut").touch()
"""

KILLS = """
import os, signal, time
from megatron_bridge import Hook

class Kills(Hook):
    def on_step_start(self, event):
        rank, step, delay = os.environ["KILL"].split()
        if event.run.ranks.rank == int(rank) and event.step >= int(step):
            time.sleep(float(delay))
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def on_one_host(shared_workspace):
    return shared_workspace.reference(SETTINGS, layout=DP2)


def train(hosts, workspace, *overrides, **environment):
    """One rank on each host, with the variables that torchrun would set."""
    arguments = ["train", "recipe.yaml", *(f"{key}={value}" for key, value in SETTINGS.items())]
    variables = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": ""}

    def rank(number):
        own = {"RANK": str(number), "XDG_CACHE_HOME": str(workspace.folder / f"cache{number}")}
        done = run_forked(
            "megatron_bridge",
            [*arguments, *overrides],
            workspace.folder,
            host=hosts[number],
            **variables | own | environment,
        )
        print(f"{hosts[number].name} exited with {done.returncode}:\n{done.stderr}")
        return done

    start_fork_server()
    with ThreadPoolExecutor() as threads:
        return list(threads.map(rank, range(2)))


def assert_same_run(run_dir, expected):
    assert [line["loss"] for line in read_metrics(run_dir)] == expected.column("loss")
    last = run_dir / "checkpoints" / expected.checkpoint().name
    assert same_weights(read_tensors(last), read_tensors(expected.checkpoint()))
    assert read_status(run_dir)["state"] == "finished"


def test_with_a_shared_folder_the_run_is_one_hosts_and_resumes(hosts, workspace, on_one_host):
    stop = "hooks.stop={type: 'megatron_bridge.testing:Interrupt', at: 3}"
    assert [each.returncode for each in train(hosts, workspace, stop)] == [0, 0]
    assert saved_steps(workspace.folder / "run") == "2 3"
    first, second = train(hosts, workspace)
    assert (first.returncode, second.returncode) == (0, 0)
    assert "Resuming from" in first.stderr
    assert_same_run(workspace.folder / "run", on_one_host)


def local_disks(hosts, workspace):
    """A path that leads to another folder on each host, and those folders."""
    disks = [workspace.folder / host.name for host in hosts]
    (scratch := workspace.folder / "scratch").mkdir()
    for host, disk in zip(hosts, disks, strict=True):
        disk.mkdir()
        host.run("mount", "--bind", disk, scratch)
    return scratch, disks


def test_a_remote_run_outlasts_ten_kills_and_an_outage_on_wiped_disks(hosts, workspace):
    pytest.importorskip("obstore")
    longer = {"train.train_iters": 26, "hooks.ema": {}}
    unbroken = workspace.fit(SETTINGS, longer, layout=DP2)[0]
    scratch, disks = local_disks(hosts, workspace)
    workspace.write("kills.py", KILLS)
    draw = random.Random(0)
    with closing(object_store.Server(hosts[1])) as server:
        overrides = [f"{key}={value}" for key, value in longer.items()]
        overrides += [f"run_dir={scratch}/run", f"remote_dir={server.new_bucket()}/run"]

        def start_on_empty_disks(*more, **variables):
            for path in [path for disk in disks for path in disk.iterdir()]:
                shutil.rmtree(path)
            variables |= object_store.environment(server.endpoint)
            return train(
                hosts, workspace, *overrides, *more, XDG_CACHE_HOME=str(scratch), **variables
            )

        resumed_from = set()
        for number in range(10):
            # The step after a save, so that the kill meets the upload at some point of its own.
            rank, step, delay = number % 2, 3 + 2 * number, draw.choice([0, 0.02, 0.05, 0.1, 0.3])
            ends = start_on_empty_disks(
                "hooks.kills.type=kills.py:Kills", KILL=f"{rank} {step} {delay}"
            )
            assert ends[rank].returncode == -signal.SIGKILL
            resumed_from.update(re.findall(r"Resuming from \S+step_(\d+)", ends[0].stderr))
        assert len(resumed_from) >= 5
        with server.outage_at(r"PUT .*step_00000024/rank_00001", seconds=0.5):
            assert [each.returncode for each in start_on_empty_disks()] == [0, 0]
        assert [read_status(disk / "run")["state"] for disk in disks] == ["finished"] * 2
        assert "has finished, at step 26" in start_on_empty_disks()[0].stderr
    # The last start has only fetched the metrics from the store.
    assert [line["loss"] for line in read_metrics(disks[0] / "run")] == unbroken.column("loss")
    assert not (disks[0] / "run/status.json").exists()  # this job had none of its own
    assert not list(workspace.folder.glob("host*/**/rank_*.bin"))


def test_without_a_shared_folder_nothing_starts_and_nothing_is_left(hosts, workspace):
    scratch, disks = local_disks(hosts, workspace)
    for done in train(hosts, workspace, f"run_dir={scratch}/run"):
        assert done.returncode == 2
        assert f"error: rank 1 on host1 does not see the same {scratch}/run" in done.stderr
        assert "Traceback" not in done.stderr
    assert [list(folder.iterdir()) for folder in (scratch, *disks)] == [[], [], []]


LIMITS = {
    "ranks 0, 1 hung in the phase gradient_sync": [f"hooks.watchdog.step={TIMEOUT}"],
    "another rank gave no answer": [
        "hooks.watchdog=false",
        f"parallel.distributed_timeout_minutes={(TIMEOUT + 4) / 60}",
    ],
}


@pytest.mark.parametrize("reason", LIMITS, ids=["the watchdog", "Gloo's timeout"])
def test_a_cut_link_ends_both_hosts_and_the_run_then_resumes(hosts, workspace, on_one_host, reason):
    run_dir = workspace.folder / "run"
    cut = f"hooks.cut.type={workspace.write('cut.py', CUTS_THE_LINK)}:CutsTheLink"
    ended = train(hosts, workspace, cut, *LIMITS[reason])
    assert time.time() - (workspace.folder / "cut").stat().st_mtime < TIMEOUT + 15
    assert [each.returncode for each in ended] == [1, 1]
    status = read_status(run_dir)
    assert (status["state"], status["step"]) == ("failed", 5)
    assert reason in status["reason"]
    for done in ended:
        assert reason in done.stderr
        assert "Traceback" not in done.stderr

    hosts[0].run("ip", "link", "set", "cable", "up")
    first, second = train(hosts, workspace, cut)
    assert (first.returncode, second.returncode) == (0, 0)
    assert "Resuming from" in first.stderr
    assert_same_run(run_dir, on_one_host)
