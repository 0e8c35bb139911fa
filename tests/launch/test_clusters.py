"""A real one-node SLURM, and real torchrun agents, all on loopback."""

import json
import signal

import pytest
from jobs import ROOT, Job, paced, reserved_port, state_of, steps_done, wait_until
from support import DP2, read_metrics, saved_steps

pytestmark = pytest.mark.slow

STEPS = 150
SETTINGS = [f"train.train_iters={STEPS}", "model.num_layers=1", "train.micro_batch_size=4"]
SETTINGS += ["optimizer.lr=3e-4"]  # at ten times this, training amplifies any rounding past 1e-4


@pytest.fixture(scope="module")
def unbroken(shared_workspace):
    settings = dict(each.split("=") for each in SETTINGS)
    return shared_workspace.fit(settings, layout=DP2)[0].column("loss")


def losses(run_dir):
    lines = read_metrics(run_dir)
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    return [line["loss"] for line in lines]


@pytest.mark.parametrize("file", ["one-node.sbatch", "many-nodes.sbatch"])
def test_an_sbatch_job_is_signalled_saves_is_requeued_and_finishes(
    slurm, workspace, unbroken, file
):
    run_dir = workspace.folder / "run"
    submit = ["sbatch", "--parsable", "--nodes=1", "--time=60", ROOT / "recipes" / file]
    arguments = [run_dir, "recipe.yaml", *SETTINGS, paced(workspace)]
    job = slurm(
        *submit, *arguments, cwd=workspace.folder, NPROC="2", TORCHRUN_ARGS="--local-addr 127.0.0.1"
    ).stdout.strip()
    try:
        wait_until(lambda: steps_done(run_dir) >= 2)
        slurm("scancel", "--signal=USR1", job)
        wait_until(lambda: state_of(run_dir) == "interrupted")
        stopped_at = steps_done(run_dir)
        workspace.write("hurry", "")
        wait_until(lambda: state_of(run_dir) == "finished")
        wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job).stdout)
    finally:
        print((workspace.folder / f"slurm-{job}.out").read_text())
    assert "Restarts=1" in slurm("scontrol", "show", "job", job).stdout
    assert saved_steps(run_dir) == f"{stopped_at} {STEPS}"
    assert losses(run_dir) == unbroken


def test_plain_srun_with_a_task_a_rank_stops_before_the_time_limit(slurm, workspace, unbroken):
    srun = [
        "srun",
        "--ntasks=2",
        "--overcommit",
        "--time=60",
        "megatron-hooks",
        "train",
        "recipe.yaml",
    ]
    finished = slurm(
        *srun, *SETTINGS, "hooks.exit_conditions.slurm_margin=1h", cwd=workspace.folder
    )
    assert finished.returncode == 0, finished.stderr
    status = json.loads((workspace.folder / "run/status.json").read_text())
    assert (status["state"], status["step"]) == ("interrupted", 1)
    manifest = json.loads(
        (workspace.folder / "run/checkpoints/step_00000001/manifest.json").read_text()
    )
    assert (manifest["world_size"], manifest["metrics"]["loss"]) == (2, unbroken[0])


def test_two_torchrun_agents_are_signalled_and_then_carry_on_when_one_is_lost(workspace, unbroken):
    run_dir = workspace.folder / "run"
    arguments = [ROOT / "scripts/torchrun-nodes", "recipe.yaml", *SETTINGS, paced(workspace)]

    def agent(port, nodes, is_host):
        quick = (
            f"is_host={is_host},last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=5"
        )
        more = f"--local-addr 127.0.0.1 --rdzv-conf {quick}"
        variables = {
            "RENDEZVOUS": f"127.0.0.1:{port}",
            "NODES": nodes,
            "NPROC": "1",
            "TORCHRUN_ARGS": more,
        }
        return Job(
            [*arguments, "hooks.checkpoint={every: 4, keep: null}"], workspace.folder, **variables
        )

    port = reserved_port()
    with agent(port, "2", True) as host, agent(port, "2", False) as other:
        wait_until(lambda: steps_done(run_dir) >= 2)
        for each in (host, other):  # as SLURM does
            each.process.send_signal(signal.SIGUSR1)
        host.wait(), other.wait()
    assert state_of(run_dir) == "interrupted"

    stopped_at, port = steps_done(run_dir), reserved_port()
    with agent(port, "1:2", True) as host, agent(port, "1:2", False) as other:
        wait_until(lambda: steps_done(run_dir) >= stopped_at + 9)
        other.kill()
        workspace.write("hurry", "")
        assert host.wait() == 0
        assert "ranks: 2 -> 1" in host.output
    assert losses(run_dir)[: stopped_at + 1] == unbroken[: stopped_at + 1]
    assert losses(run_dir) == pytest.approx(unbroken, rel=1e-4)
    assert [line["samples"] for line in read_metrics(run_dir)] == list(range(8, 8 * STEPS + 1, 8))
