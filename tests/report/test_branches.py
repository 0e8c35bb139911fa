"""The report of a trunk and its branches, in folders and in a bucket."""

import html
import json
import re

import pytest
from typer.testing import CliRunner

from megatron_bridge.cli import app
from megatron_bridge.storage.object_store import ObjectStore


def files_of(first, last, parent=None):
    lines = ({"step": n, "tokens": 10 * n, "loss": 9 - n / 10 - first} for n in range(first, last))
    files = {"metrics.jsonl": "\n".join(map(json.dumps, lines)), "recipe.yaml": f"seed: {first}"}
    if parent is not None:
        record = {"run": str(parent), "checkpoint": f"{parent}/checkpoints/x", "step": first - 1}
        files["parent.json"] = json.dumps(record)
    return files


def write_run(folder, *arguments):
    folder.mkdir()
    for name, text in files_of(*arguments).items():
        (folder / name).write_text(text)
    return folder


def report(*arguments):
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    with open(result.stdout.removeprefix("wrote ").strip()) as page:
        return page.read()


def lines_of(page):
    return [each.split() for each in re.findall('<polyline points="(.*?)"', page)]


@pytest.mark.parametrize("by", ["step", "tokens"])
def test_each_branch_leaves_its_parents_curve_at_a_mark(tmp_path, by):
    trunk = write_run(tmp_path / "trunk", 1, 9)
    anneal = write_run(tmp_path / "anneal", 5, 8, trunk)
    long = write_run(tmp_path / "long", 7, 12, anneal)
    page = report(long, write_run(tmp_path / "cooldown", 3, 5, trunk), "--by", by)
    first, second, third, fourth = lines_of(page)
    assert [second[0], third[0], fourth[0]] == [first[3], second[2], first[1]]
    marks = re.findall(r'class="fork c\d" d="M(\S+) ', page)
    assert marks == [line[0].partition(",")[0] for line in (second, third, fourth)]
    assert "long <small>from anneal at step 6</small>" in page
    assert (long / "report.html").exists()


def test_a_branch_from_its_parents_first_checkpoint_has_the_same_mark(tmp_path):
    first = write_run(tmp_path / "first", 5, 8, write_run(tmp_path / "trunk", 1, 9))
    second = write_run(tmp_path / "second", 5, 8, first)
    longer = ({"step": n, "tokens": 40 + 80 * (n - 4), "loss": 1} for n in range(5, 8))
    (second / "metrics.jsonl").write_text("\n".join(map(json.dumps, longer)))
    page = report(second, "--by", "tokens")
    at_step_4 = lines_of(page)[0][3].partition(",")[0]
    assert re.findall(r'class="fork c\d" d="M(\S+) ', page) == [at_step_4] * 2


def test_a_parent_that_cannot_be_read_is_named_as_text(tmp_path, notices):
    branch = write_run(tmp_path / "branch", 5, 8, "/<script>gone")
    page = report(branch)
    assert "at step 4. Its parent is left out: /<script>gone holds no run" in html.unescape(page)
    assert ("<script" in page, len(lines_of(page)), page.count('"fork')) == (False, 1, 1)
    assert "is a branch. Its parent is left out" in notices.text
    assert "<small>from &lt;script&gt;gone" in report(
        branch, write_run(tmp_path / "<script>gone", 1, 9)
    )
    (branch / "parent.json").write_text("[")
    assert "parent.json is damaged" in report(branch)
    assert len(lines_of(report(write_run(tmp_path / "circle", 5, 8, tmp_path / "circle")))) == 1


def test_a_record_is_followed_only_within_a_named_bucket(tmp_path, monkeypatch, bucket, s3_server):
    monkeypatch.chdir(tmp_path)
    for run, arguments in {"trunk": (1, 9), "branch": (5, 8, f"{bucket}/trunk")}.items():
        for name, text in files_of(*arguments).items():
            ObjectStore(bucket).write(f"{run}/{name}", text.encode())
    page = report(f"{bucket}/branch")
    assert "branch <small>from trunk at step 4</small>" in page
    assert '<td class="whole">seed<td>1<td>5' in page
    local = write_run(tmp_path / "local", 5, 8, f"{bucket}/trunk")
    s3_server.requests()
    assert "is in a bucket that you have not named" in report(local)
    assert s3_server.requests() == []
    assert len(lines_of(report(local, f"{bucket}/branch"))) == 3
