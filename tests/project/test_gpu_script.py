"""What a CPU can show of scripts/gpu, and of ranks that share a GPU."""

import os
import subprocess
import sys
import venv

import pytest
import shared_gpus
from jobs import ROOT, Job
from support import command, on_ranks

pytestmark = pytest.mark.slow

SCRIPT = [sys.executable, ROOT / "scripts/gpu"]
REPORTER = """
import os
from megatron_bridge import Hook

class Report(Hook):
    def on_train_start(self, event):
        (event.run.directory / os.environ["NCCL_HOSTID"]).touch()
"""


def refusal(python, folder):
    variables = os.environ | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    finished = subprocess.run(
        [*SCRIPT, "--out", folder / "out"], env=variables, capture_output=True, text=True
    )
    assert finished.returncode == 2
    assert not (folder / "out").exists()
    return finished.stderr


def test_it_says_what_the_environment_lacks(tmp_path):
    assert "there is no interpreter" in refusal(tmp_path / "python", tmp_path)
    venv.create(tmp_path / "empty", symlinks=True)
    assert "PYTHON: torch megatron-core numpy" in refusal(tmp_path / "empty/bin/python", tmp_path)
    assert "finds no GPU" in refusal(sys.executable, tmp_path)


def test_a_part_that_runs_out_of_time_is_ended_with_all_that_it_started(tmp_path):
    arguments = "benchmark", "--rehearse", "--seconds=12", "--out", tmp_path
    with Job([*SCRIPT, *arguments], tmp_path, PYTHON=sys.executable) as job:
        assert job.wait() == 1
    assert "benchmark ran out of time" in (tmp_path / "summary.txt").read_text()
    assert (tmp_path / "benchmark.txt").read_text() in job.output


def host_of(placement):
    return os.environ.get("NCCL_HOSTID")


def test_ranks_pass_for_hosts_only_when_there_are_too_few_gpus(workspace):
    hook = f"hooks.report.type={workspace.write('report.py', REPORTER)}:Report"
    with shared_gpus.sharing(gpus=1):
        assert on_ranks(host_of, 2) == ["rank-0", "rank-1"]
        finished = command("train", workspace.file, hook, "--nproc=2", cwd=workspace.folder)
    assert finished.returncode == 0, finished.stderr
    assert len(list(workspace.folder.glob("run/rank-[01]"))) == 2
    with shared_gpus.sharing(gpus=2):
        assert on_ranks(host_of, 2) == [None, None]
    assert on_ranks(host_of, 2) == [None, None]
