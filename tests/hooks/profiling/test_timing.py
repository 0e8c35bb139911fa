"""The hooks `timing` and `pipeline_trace`."""

import csv
import itertools
import json
import time
from collections import defaultdict

import pytest
from support import DP2, PP2_VPP2

from megatron_bridge import Hook, InputError
from megatron_bridge.hooks.profiling import timing
from megatron_bridge.report.records import read_run

HOSTILE = '=1+1,"<script>alert(1)</script>'


class SlowOnRankOne(Hook):
    def on_forward_start(self, event):
        time.sleep(0.2 * event.run.ranks.rank)


@pytest.mark.slow
def test_timing_finds_the_slow_hook_and_its_rank(workspace):
    hook = {"type": f"{__name__}:SlowOnRankOne"}
    settings = {"hooks": {"timing": {"window": 3}, HOSTILE: hook}, "data.split": [99, 1]}
    outcomes = workspace.fit(settings, layout=DP2)
    with (outcomes[0].result.directory / "timing.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["last_step"], row["steps"]) for row in rows} == {("3", "3"), ("4", "1")}
    seconds = defaultdict(float)
    for row in rows:
        seconds[int(row["rank"]), row["kind"], row["name"]] += float(row["seconds"])
    assert seconds[0, "hook", f"'{HOSTILE}"] < 8 * 0.2 <= seconds[1, "hook", f"'{HOSTILE}"]
    phases = {"data", "forward", "backward", "schedule", "gradient_sync", "update", "other"}
    assert {name for rank, kind, name in seconds if (rank, kind) == (1, "phase")} == phases | {
        "evaluation",
        "save",
    }


class FakeClock(Hook):
    """Only this moves the clock: a second in each forward pass, and three at each step's end."""

    _now: float = 0.0

    def on_loss_ready(self, event):
        self._now += 1

    def on_step_end(self, event):
        self._now += 3


def test_each_moment_counts_once_and_a_gpus_marks_are_read_only_when_passed(
    workspace, monkeypatch, capsys, notices
):
    hook, waits = FakeClock(), []

    class Mark:
        """As a CUDA event on a device that runs a step behind the host."""

        def __init__(self, run):
            self.run, self.step, self.time = run, run.progress.step, hook._now

        def query(self):
            return self.step < self.run.progress.step - 1

        def synchronize(self):
            if not self.query():
                waits.append(self.run.activity.event)

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    monkeypatch.setattr(timing.clock, "mark", Mark)
    workspace.fit({"hooks.timing": {"window": 2}}, hooks=[hook])
    assert set(waits) == {"LoopEnd"}
    header, first, *_ = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["time", "share"]
    assert first.split() == ["hook", "fake_clock", "100.0%", *["28.000"] * 3, "0"]
    assert notices.text.count("The hook fake_clock takes 100% of each step on rank 0") == 1


@pytest.fixture(scope="module")
def traced(shared_workspace):
    hooks = {"pipeline_trace": {"steps": "2, 4"}, "timing": {"table": False}}
    settings = {"hooks": hooks, "data.split": [99, 1]}
    return shared_workspace.fit(settings, layout=PP2_VPP2)[0]


@pytest.mark.engine
def test_the_trace_has_each_pass_of_each_chunk_and_the_bubble(traced):
    paths = sorted((traced.result.directory / "traces").iterdir())
    assert [path.name for path in paths] == [f"pipeline_step_0000000{n}.json" for n in (2, 4)]
    trace = json.loads(paths[0].read_text())
    passes = [each for each in trace["traceEvents"] if each.get("cat") in ("forward", "backward")]
    found = {(e["pid"], e["cat"], e["args"]["microbatch"], e["args"]["chunk"]): e for e in passes}
    assert sorted(found) == list(
        itertools.product(range(2), ("backward", "forward"), range(4), range(2))
    )
    for (rank, kind, microbatch, chunk), each in found.items():
        if kind == "forward":
            assert each["ts"] + each["dur"] <= found[rank, "backward", microbatch, chunk]["ts"]
    span = max(e["ts"] + e["dur"] for e in passes) - min(e["ts"] for e in passes)
    bubble = {"measured": 1 - sum(e["dur"] for e in passes) / (2 * span), "theoretical": 1 / 9}
    assert trace["otherData"]["bubble"] == pytest.approx(bubble)
    assert {k: traced.metrics[1][f"bubble/{k}"] for k in bubble} == pytest.approx(bubble)


def test_files_that_cannot_be_written_end_no_run(workspace, notices):
    (workspace.folder / "run/timing.csv").mkdir(parents=True)
    workspace.write("run/traces", "a file")
    hooks = {"timing": {"table": False}, "pipeline_trace": {}}
    (outcome,) = workspace.fit({"run_dir": workspace.folder / "run", "hooks": hooks})
    assert outcome.result.state == "finished"
    assert notices.text.count("Cannot write") == 3


def test_nvtx_needs_cuda(workspace):
    with pytest.raises(InputError, match="nvtx needs CUDA"):
        workspace.fit({"hooks.timing.nvtx": True})


@pytest.mark.gpu
def test_cuda_events_time_the_phases(workspace):
    hooks = {"timing": {"nvtx": True, "window": 2}, "pipeline_trace": {}}
    (outcome,) = workspace.fit({"device": "cuda", "hooks": hooks})
    assert read_run(outcome.result.directory, "step").stages[0]["forward"] > 0
    assert 0 <= outcome.metrics[2]["bubble/measured"] < 1
