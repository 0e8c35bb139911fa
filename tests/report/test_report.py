"""A run's history, and the HTML report that is made from it."""

import json
import math
from html.parser import HTMLParser

import pytest
from support import PP2_VPP2, Probe
from typer.testing import CliRunner

from megatron_bridge import HookError
from megatron_bridge.cli import app
from megatron_bridge.report.records import history_rows, read_run, wall_time

HOSTILE = '=1+1,"<script>alert(1)</script>'


@pytest.fixture(scope="module")
def traced(shared_workspace):
    hooks = {"pipeline_trace": {"steps": "2, 4"}, "timing": {"table": False}}
    settings = {"hooks": hooks, "data.split": [99, 1]}
    return shared_workspace.fit(settings, layout=PP2_VPP2)[0]


class Eventful(Probe):
    rewinds = False
    fail_at: int = 0

    def on_gradients_ready(self, event):
        if event.step == 2:
            event.skip(HOSTILE)

    def on_step_end(self, event):
        event.run.log(HOSTILE, math.nan if event.step == 1 else event.step)
        if event.step == 6 and not event.run.rollbacks:
            event.run.request_rollback(HOSTILE)
        elif event.step == self.fail_at and event.run.rollbacks:
            raise RuntimeError(HOSTILE)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text.strip())


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_the_report_tells_a_runs_story_and_its_text_stays_text(workspace, traced):
    folder = workspace.folder / "<b>&"
    settings = {"run_dir": folder, "train.train_iters": 9, "data.text_field": HOSTILE}
    settings |= {"hooks.checkpoint": {"every": 4, "background": False}}
    with pytest.raises(HookError):
        workspace.fit(settings, hooks=[Eventful(fail_at=7)])
    with (folder / "history.jsonl").open("a") as file:
        file.write('{"time": 17')
    workspace.fit(settings, hooks=[Eventful()])
    history = read_run(folder, "step").history
    assert [each[1:3] for each in history_rows(history)] == [
        *[(0, "start"), (2, "skip"), (4, "save"), (4, "rollback"), (7, "failed")],
        *[(4, "restart"), (8, "save"), (9, "save"), (9, "finished")],
    ]
    began = history[0]["time"] - sum(history[0]["seconds"].values())
    assert sum(wall_time(history).values()) == pytest.approx(history[-1]["time"] - began, abs=0.1)

    with (folder / "recipe.yaml").open("a") as file:
        file.write("extra: {api_key: hunter2, uri: 'https://me:hunter2@example.com'}\n")
    assert report(folder).exit_code == 0
    page = Page(folder / "report.html")
    # A curve's title, the reasons of the skip, the rollback and the failure, and a setting.
    assert sum(HOSTILE in text for text in page.texts) == 5
    assert "<b>&" in page.texts
    assert not {"script", "link", "img"} & {*page.tags}
    assert not {"src", "href"} & page.attributes
    assert "hunter2" not in (folder / "report.html").read_text()

    both = workspace.folder / "out/both.html"
    assert report(folder, traced.result.directory, "--by=tokens", "-o", both).exit_code == 0
    loss = both.read_text().split("<figcaption>loss")[1].split("</figure>")[0]
    assert loss.count("<polyline") == 2
    texts = Page(both).texts
    assert {"parallel.pp", "rank 1 (pp 1, tp 0, dp 0)", "backward", "val/loss"} <= {*texts}
    assert "model.hidden_size" not in texts


def test_only_steps_that_were_kept_count_as_useful():
    def line(time, event, step, **seconds):
        return {"time": time, "event": event, "step": step, "seconds": seconds}

    history = [
        line(2, "start", 0, other=2),
        line(12, "alive", 10, training=10),
        line(20, "alive", 16, training=6, save=2),
        line(21, "rollback", 10, load=1),
        line(31, "alive", 20, training=10),
        line(36, "alive", 25, training=5),
        line(100, "start", 20, other=4),
        line(110, "end", 30, training=10),
    ]
    expected = {"useful training": 30, "steps done again": 11, "not running": 60, "other": 6}
    assert wall_time(history) == expected | {"saving": 2, "loading": 1}
    assert (36, 25, "lost") in [each[:3] for each in history_rows(history)]


def test_a_report_needs_only_metrics_however_long_or_odd(tmp_path):
    lines = [
        {"step": n, "loss": 1e6 if n == 777 else 1 / n, "zero": 0, "odd": None}
        for n in range(1, 50_000)
    ]
    text = "\r\n".join(map(json.dumps, lines)) + '\r\n\r\n[1]\r\n{"step": 5'
    (tmp_path / "metrics.jsonl").write_text(text, encoding="utf-8-sig")
    assert report(tmp_path).exit_code == 0
    assert (tmp_path / "report.html").stat().st_size < 60_000
    assert {"49,999", "log scale", "1M"} <= {*Page(tmp_path / "report.html").texts}
    for arguments, message in [
        ([tmp_path / "none"], "holds no run"),
        ([tmp_path, "-o", tmp_path / "metrics.jsonl"], "ends in .html"),
    ]:
        refused = report(*arguments)
        assert (refused.exit_code, message in refused.stderr) == (2, True)


def test_damaged_side_files_cost_the_report_only_their_own_lines(tmp_path):
    start = {"time": 1e9, "event": "start", "step": 0, "seconds": {"set-up": 2}}
    odd = [{"time": 1e12}, {"seconds": 5}, {"seconds": {"other": None}}]
    failed = start | {"event": "end", "state": "failed", "reason": "no db://me:hunter2@db"}
    lines = [start, *(start | each for each in odd), failed]
    files = {
        "status.json": json.dumps(failed).encode(),
        "history.jsonl": "\n".join(map(json.dumps, lines)).encode() + b"\n\xff" + bytes(9000),
        "timing.csv": b"rank,kind,name,seconds\n0,phase,data,1\n0,phase,save,inf\n"
        + bytes(200_000),
        "recipe.yaml": b"note: 2024-13-45",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert report(tmp_path).exit_code == 0
    records = read_run(tmp_path, "step")
    assert ([line["event"] for line in records.history], records.stages) == (
        ["start", "end"],
        {0: {"data": 1}},
    )
    assert "hunter2" not in (tmp_path / "report.html").read_text()
