"""The commands of the guide to long runs work one after the other, on a smaller model."""

import json
import shlex
from pathlib import Path

import pytest
from support import read_metrics
from test_docs import ROOT, blocks_of, commands_of
from typer.testing import CliRunner

from megatron_bridge.cli import app

PAGE = ROOT / "docs/guides/long-runs.md"
SMALLER = {
    "base": str(ROOT / "recipes/tiny.yaml"),
    "device": "cpu",
    "model": {"num_layers": 1, "hidden_size": 16, "ffn_hidden_size": 16},
    "train": {"global_batch_size": 4},
    "hooks": {"evaluation": {"samples": 4}},
}


@pytest.mark.slow
def test_every_stage_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny").write_text(json.dumps(SMALLER))  # a file goes before a bundled recipe
    for block in blocks_of(PAGE):
        block.file.write_text(block.text)
    for command in commands_of(PAGE):
        result = CliRunner().invoke(app, shlex.split(command.text, comments=True))
        assert result.exit_code == 0, f"{command.text}\n{result.output}"
    stages = {"cooldown": (101, 120), "anneal": (201, 240), "long": (241, 260), "average": (1, 1)}
    for name, steps in stages.items():
        lines = read_metrics(Path("runs") / name)
        assert (lines[0]["step"], lines[-1]["step"]) == steps
    assert Path("exports/average/config.json").exists()
