"""The profiler's windows, however the run goes through them."""

import json
import pickle
import time

import pytest
import torch
from support import PP2_VPP2, fit

from megatron_bridge import Hook, RecipeError, events
from megatron_bridge.hooks import Profiler
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

SMALL = {"model.num_layers": 1, "train.global_batch_size": 4}


def read_traces(directory):
    """The events of each file, by its name without the zeros."""
    return {
        path.stem.removeprefix("profile_steps_").replace("0000000", ""): json.loads(
            path.read_text()
        )["traceEvents"]
        for path in (directory / "traces").iterdir()
    }


def labels(trace, prefix=""):
    ranges = sorted((e for e in trace if e.get("cat") == "user_annotation"), key=lambda e: e["ts"])
    return [each["name"] for each in ranges if each["name"].startswith(prefix)]


def steps_by_file(directory):
    return {
        name: [int(label.split()[1]) for label in labels(trace, "step ")]
        for name, trace in read_traces(directory).items()
    }


class Fail(Hook):
    at: int
    error: type[BaseException] = MemoryError

    def on_forward_end(self, event):
        if event.step == self.at:
            raise self.error


def test_windows_are_labelled_and_cost_nothing_outside(workspace):
    class Watch(Hook):
        def on_gradients_ready(self, event):
            is_inside, run = event.step in (2, 4), event.run
            assert torch.autograd._profiler_enabled() == is_inside
            assert bool(run.engine.pipeline.pass_contexts) == is_inside
            assert not run.bus.subscribers(events.ForwardStart)

    options = {"steps": "2, 4-9", "shapes": True, "stacks": True, "memory": True}
    [outcome] = workspace.fit(SMALL, {"hooks.profiler": options}, hooks=[Watch()])
    assert steps_by_file(outcome.result.directory) == {"2-2_rank_0": [2], "4-4_rank_0": [4]}
    trace = read_traces(outcome.result.directory)["2-2_rank_0"]
    expected = ["step 2", "data", "forward_backward", "forward 0", "backward 0", "forward 1"]
    expected += ["backward 1", "gradient_sync", "update"]
    assert [label for label in labels(trace) if label in expected] == expected
    assert any("Input Dims" in each.get("args", {}) for each in trace)
    assert any(each.get("cat") == "python_function" for each in trace)
    assert any(each["name"] == "[memory]" for each in trace)
    assert outcome.history == workspace.fit(SMALL)[0].history


def test_stops_and_resumes_inside_at_the_end_of_and_after_a_window(workspace, notices):
    recipe = workspace.recipe(SMALL, {"train.train_iters": 6, "hooks.profiler.steps": "2-4"})
    for at in (2, 4, 5, 6):
        fit(recipe, hooks=[Interrupt(at=at)])
    assert steps_by_file(recipe.run_dir) == {"2-2_rank_0": [2], "3-4_rank_0": [3, 4]}
    assert "resumes after step 4, so it will not record steps 2-4" in notices.text


@pytest.mark.slow
def test_failures_leave_their_traces_and_no_profiler(workspace):
    recipe = workspace.recipe(SMALL, {"hooks.profiler.steps": "2-3"})
    with pytest.raises(RuntimeError, match="MemoryError"):
        fit(recipe, hooks=[Fail(at=3)])
    with pytest.raises(KeyboardInterrupt):
        fit(recipe, hooks=[Fail(at=2, error=KeyboardInterrupt)])
    assert not torch.autograd._profiler_enabled()
    fit(recipe)
    assert steps_by_file(recipe.run_dir) == {
        "2-3_rank_0": [2, 3],
        "2-2_rank_0": [2],
        "2-3_rank_0_take_2": [2, 3],
    }


def test_rollbacks_inside_at_the_end_of_and_after_a_window(workspace):
    class GoBack(Hook):
        _due: list = [2, 3, 4]  # noqa: RUF012

        def on_step_end(self, event):
            if event.step == 1:
                event.run.request_save(background=False)
            if self._due[:1] == [event.step]:
                event.run.request_rollback(f"at {self._due.pop(0)}", skip_data=False)

    [outcome] = workspace.fit(SMALL, hooks=[Profiler(steps="2-3"), GoBack()])
    whole = {f"2-3_rank_0{take}": [2, 3] for take in ("", "_take_2", "_take_3")}
    assert steps_by_file(outcome.result.directory) == {"2-2_rank_0": [2], **whole}


class SlowToWrite(Profiler):
    def _start(self, recording):
        super()._start(recording)
        recording._tools.callback(time.sleep, 3)


class Impatient(Hook):
    """Leaves the second step less time than the writing takes, however slow the machine is."""

    def on_step_start(self, event):
        self._began = time.monotonic()

    def on_step_end(self, event):
        if event.step == 2:
            event.run.hooks["watchdog"].step = time.monotonic() - self._began + 2

    def on_metrics_ready(self, event):
        event.run.hooks["watchdog"].step = None


@pytest.mark.slow
def test_one_stage_writes_for_longer_than_the_watchdog_allows_a_step(workspace):
    changes = {"train.train_iters": 3, "train.global_batch_size": 4}
    hooks = [SlowToWrite(steps=2, ranks=1), Impatient()]
    outcomes = workspace.fit(changes, layout=PP2_VPP2, hooks=hooks)
    [(name, trace)] = read_traces(outcomes[0].result.directory).items()
    assert name == "2-2_rank_1"
    for direction in ("forward ", "backward "):
        expected = [f"{direction}{m}, chunk {c}" for m in range(2) for c in range(2)]
        assert sorted(labels(trace, direction)) == expected


def test_a_trace_that_cannot_be_written_does_not_end_the_run(workspace, notices):
    recipe = workspace.recipe(SMALL, {"hooks.profiler.steps": "2, 50-60", "hooks.history": False})
    workspace.write(f"{recipe.run_dir.name}/traces", "a file in the folder's place")
    assert fit(recipe)[0].result.state == "finished"
    assert "Could not write" in notices.text
    assert "ends at step 4, so it will not record steps 50-60" in notices.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool": "nsys"}, "nsys needs CUDA"),
        ({"memory_snapshot": True}, "memory_snapshot needs CUDA"),
        ({"tool": None}, "nothing to record"),
        ({"tool": "nsys", "stacks": True}, "stacks is an option of PyTorch's"),
        ({"ranks": [0, 1]}, "no rank 1 among 1"),
        ({"every": 2}, "must see every step"),
    ],
)
def test_what_cannot_work_is_refused(workspace, options, message):
    with pytest.raises(RecipeError, match=message):
        workspace.fit(SMALL, {"hooks.profiler": options})


@pytest.mark.gpu
def test_running_out_of_memory_leaves_a_snapshot_and_the_kernels(workspace):
    class Exhaust(Hook):
        def on_backward_end(self, event):
            if event.step == 3:
                torch.empty(1 << 45, device=event.run.device)

    options = {"steps": "2-4", "memory_snapshot": True}
    recipe = workspace.recipe(SMALL, {"device": "cuda", "hooks.profiler": options})
    with pytest.raises(RuntimeError, match="out of memory"):
        fit(recipe, hooks=[Exhaust()])
    snapshot, trace = sorted((recipe.run_dir / "traces").iterdir())
    history = pickle.loads(snapshot.read_bytes())["device_traces"][0]
    assert {"alloc", "oom"} <= {each["action"] for each in history}
    assert any(each.get("cat") == "kernel" for each in json.loads(trace.read_text())["traceEvents"])


@pytest.mark.gpu
def test_nsys_gets_a_capture_for_each_window(workspace, monkeypatch):
    calls = []
    for name in ("start", "stop"):
        real = getattr(torch.cuda.profiler, name)
        monkeypatch.setattr(
            torch.cuda.profiler, name, lambda n=name, f=real: calls.append(n) or f()
        )
    options = {"steps": "2, 4", "tool": "nsys", "shapes": True}
    workspace.fit(SMALL, {"device": "cuda", "hooks.profiler": options})
    assert calls == ["start", "stop"] * 2
