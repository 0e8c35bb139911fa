"""`doctor` on real ranks: healthy ones, and ones with faults planted by planted_doctor.py."""

import json
import platform
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from forks import run_forked, start_fork_server
from jobs import reserved_port
from support import command

pytestmark = pytest.mark.slow

PROMISES = ["layouts", "resume", "hooks"]


def launch(folders, faults, *arguments, world_size=None):
    """A rank in each working folder, with the faults that are given for it."""
    port, count = reserved_port(), world_size or len(folders)

    def run(rank):
        words = [rank, count, port, faults.get(rank, ""), "run", *arguments]
        folders[rank].mkdir(exist_ok=True)
        return run_forked("planted_doctor", list(map(str, words)), folders[rank])

    start_fork_server()
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(run, range(len(folders))))
    print(*(each.stdout + each.stderr for each in ranks))
    return ranks


def read_findings(run_dir):
    findings = json.loads((run_dir / "doctor.json").read_text())
    return findings, {check["name"]: check for check in findings["checks"]}


def faults_in(checks):
    return {name: each["ranks"] for name, each in checks.items() if each["status"] == "failed"}


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_two_ranks_pass_and_leave_a_run_as_it_was(workspace, monkeypatch):
    monkeypatch.setenv("PATH", "")  # with a C++ compiler, each rank would compile for a minute
    run_dir = workspace.fit({"train.train_iters": 1})[0].result.directory
    before = files_in(workspace.folder)
    finished = command("doctor", run_dir, "--nproc=2", "--device=cpu", cwd=workspace.folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    findings, checks = read_findings(run_dir)
    after = files_in(workspace.folder)
    del after[run_dir / "doctor.json"]
    assert after == before

    keys = "passed world_size nodes checks matmul_tflops all_reduce_gb_per_second"
    assert list(findings) == keys.split()
    assert (findings["passed"], findings["world_size"]) == (True, 2)
    (node,) = findings["nodes"]
    assert (node["name"], node["ranks"], len(node["devices"])) == (socket.gethostname(), [0, 1], 1)
    assert node["versions"]["python"] == platform.python_version()
    assert node["versions"]["torch"] == torch.__version__
    assert {"cuda", "nccl", "driver", "megatron_core", "transformer_engine"} < {*node["versions"]}
    assert [rate > 0 for rate in findings["matmul_tflops"]] == [True, True]
    assert findings["all_reduce_gb_per_second"] > 0
    names = "rendezvous nodes device folder matmul all_reduce kernels layouts resume hooks"
    assert list(checks) == names.split()
    assert {check["status"] for check in checks.values()} == {"ok"}
    for layout in ("tp=2", "pp=2 vpp=2", "shard=parameters"):
        assert layout in checks["layouts"]["detail"]
    for check in checks.values():
        assert finished.stdout.count(f"\n{check['name']} ") == 1
        assert all(line in finished.stdout for line in check["detail"].splitlines())


def test_it_passes_under_srun(slurm, tmp_path):
    srun = ["srun", "--ntasks=2", "--overcommit", "--time=5"]
    finished = slurm(*srun, "megatron-hooks", "doctor", "--device=cpu", cwd=tmp_path, CXX="absent")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    findings, checks = read_findings(tmp_path)
    assert (findings["passed"], findings["world_size"]) == (True, 2)
    assert [checks[name]["status"] for name in PROMISES] == ["ok"] * 3
    assert "fp8" in checks["kernels"]["detail"].partition("absent")[0]
    assert "absent on all ranks: compiled" in checks["kernels"]["detail"]
    assert [path.name for path in tmp_path.iterdir()] == ["doctor.json"]


@pytest.mark.engine
def test_one_rank_says_what_it_cannot_show(tmp_path):
    (alone,) = launch([tmp_path], {})
    findings, checks = read_findings(tmp_path / "run")
    assert (alone.returncode, findings["all_reduce_gb_per_second"]) == (0, None)
    assert checks["all_reduce"]["status"] == "skipped"
    assert [checks[name]["status"] for name in PROMISES] == ["ok"] * 3
    assert "One rank cannot show" in checks["layouts"]["detail"]
    assert "One rank cannot show" in checks["hooks"]["detail"]


def test_each_planted_fault_is_named_with_its_rank(tmp_path):
    shared, private = tmp_path / "shared", tmp_path / "private"
    (private / "run").mkdir(parents=True)
    faults = {0: "wrong_sums", 1: "slow", 2: "other_node wrong_kernel"}
    ranks = launch([shared, shared, private], faults)
    assert [each.returncode for each in ranks] == [1, 1, 1]
    findings, checks = read_findings(shared / "run")
    assert not findings["passed"]
    assert faults_in(checks) == {
        "nodes": [2],
        "folder": [2],
        "matmul": [1],
        "all_reduce": [0],
        "kernels": [2],
    }
    table = ranks[0].stdout
    assert f"rank 1 on {socket.gethostname()}: slow" in table
    assert f"rank 2 on odd-one: {private / 'run'} is not the folder that rank 0 sees" in table
    assert f"rank 2 on odd-one: python is 3.99.0, not {platform.python_version()}" in table
    assert "rank 2 on odd-one: eager swiglu: differs from its formula by 0.01" in table
    assert [checks[name]["status"] for name in PROMISES] == ["skipped"] * 3
    assert [each.stdout for each in ranks[1:]] == ["", ""]
    assert set(files_in(tmp_path)) == {
        *(shared, shared / "run", shared / "run/doctor.json"),
        *(private, private / "run"),
    }


def test_a_rank_whose_weights_drift_breaks_all_three_promises(tmp_path):
    ranks = launch([tmp_path] * 2, {1: "drifting_weights"})
    assert [each.returncode for each in ranks] == [1, 1]
    _, checks = read_findings(tmp_path / "run")
    assert list(faults_in(checks)) == PROMISES
    assert "at step 2 is" in checks["layouts"]["detail"]
    assert "at step 2 is" in checks["resume"]["detail"]
    assert checks["hooks"]["ranks"] == [1]


def test_a_missing_rank_is_named(tmp_path):
    ranks = launch([tmp_path] * 2, {}, "--timeout=4", world_size=3)
    assert [each.returncode for each in ranks] == [1, 1]
    _, checks = read_findings(tmp_path / "run")
    assert faults_in(checks) == {"rendezvous": [2]}
    assert "rank 2: not there after 4 s" in ranks[0].stdout
    assert {each["status"] for each in checks.values()} == {"failed", "skipped"}


def test_without_rank_0_a_rank_gives_up_by_itself(tmp_path):
    alone = run_forked(
        "planted_doctor", ["1", "2", str(reserved_port()), "", "--timeout=1"], tmp_path
    )
    assert alone.returncode == 1
    assert "error: rank 1 cannot reach the rendezvous within 1 s" in alone.stderr


def test_a_collective_that_hangs_is_reported(tmp_path):
    ranks = launch([tmp_path] * 2, {1: "hung_collective"}, "--timeout=10")
    assert [each.returncode for each in ranks] == [1, 1]
    _, checks = read_findings(tmp_path / "run")
    assert faults_in(checks) == {"all_reduce": [0, 1]}
    assert "not done after 10 s, in hang (planted_doctor.py" in checks["all_reduce"]["detail"]
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["doctor.json"]


def test_a_rank_that_dies_is_blamed_and_not_those_that_lose_it(tmp_path):
    ranks = launch([tmp_path] * 2, {1: "killed"}, "--timeout=10")
    assert [each.returncode for each in ranks] == [1, -signal.SIGKILL]
    _, checks = read_findings(tmp_path / "run")
    assert faults_in(checks) == {"all_reduce": [1]}
    assert "no answer" in checks["all_reduce"]["detail"]


@pytest.mark.quick
def test_a_run_folder_that_cannot_be_made_is_a_fault(tmp_path):
    (tmp_path / "run").write_text("a file")
    (alone,) = launch([tmp_path], {})
    assert alone.returncode == 1
    assert f"cannot write in {tmp_path / 'run'}" in alone.stdout
    assert "FAILED: folder" in alone.stdout
    assert "Could not write run/doctor.json" in alone.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_cuda_without_a_gpu_is_a_fault(tmp_path):
    finished = command("doctor", "--device=cuda", cwd=tmp_path)
    _, checks = read_findings(tmp_path)
    assert (finished.returncode, faults_in(checks)) == (1, {"device": [0]})


@pytest.mark.gpu
def test_it_passes_on_the_gpus(tmp_path):
    count = torch.cuda.device_count()
    finished = command("doctor", "--device=cuda", f"--nproc={count}", cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    findings, _ = read_findings(tmp_path)
    assert findings["nodes"][0]["devices"] == [torch.cuda.get_device_name()] * count
    assert None not in map(findings["nodes"][0]["versions"].get, ("cuda", "nccl"))
