"""Runs stored by earlier versions, and under each version of Megatron-Core, resume for ever."""

import json
import shutil
from pathlib import Path

import pytest
from support import fit, saved_steps

from megatron_bridge import Recipe

FORMAT_1 = Path(__file__).parents[2] / "fixtures/format-1"


@pytest.mark.engine
@pytest.mark.parametrize("written_under", ["megatron-core-0.16.1", "megatron-core-0.21.0"])
def test_format_1_resumes(tmp_path, written_under):
    folder = shutil.copytree(FORMAT_1 / written_under, tmp_path / "run")
    (outcome,) = fit(
        Recipe.load(FORMAT_1 / "recipe.yaml", {"run_dir": folder, "hooks.checkpoint.keep": 1})
    )
    expected = [json.loads(line) for line in (FORMAT_1 / "expected.jsonl").read_text().splitlines()]
    assert saved_steps(folder) == "3 6"
    for line, expected_line in zip(outcome.metrics, expected, strict=True):
        assert {name: line[name] for name in expected_line} == pytest.approx(
            expected_line, rel=1e-4
        )


@pytest.mark.engine
def test_stored_optimizer_state_and_rates_resume(tmp_path):
    """Written on TP2, with a factor in force and another waiting for the next step."""
    stored = FORMAT_1.with_name("format-1-optimizers")
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    (outcome,) = fit(Recipe.load(stored / "recipe.yaml", {"run_dir": folder}))
    expected = json.loads((stored / "expected.json").read_text())
    for name, values in expected.items():
        assert outcome.column(name) == pytest.approx(values, rel=1e-5)
