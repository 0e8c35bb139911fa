"""Hooks that other packages add, from real dist-info folders, and the command that lists hooks."""

import importlib
import json
import os
import shutil
import subprocess
import sys

import jsonschema
import pytest
from typer.testing import CliRunner

from megatron_bridge import Hook, RecipeError, Trainer, evaluate_checkpoint
from megatron_bridge.cli import app
from megatron_bridge.hooks import BUILT_IN, EMA
from megatron_bridge.planning.hook_setup import build_hooks

SOURCE = '''
from megatron_bridge import Hook
from megatron_bridge.hooks import EMA


class StepCounter(Hook):
    """Count the steps.

    And say so.
    """

    stride: int = 1
    """What a step adds."""
    _count: int = 0

    def on_step_end(self, event):
        self._count += self.stride
        event.run.log("count", self._count)

    def state_dict(self):
        return {"count": self._count}

    def load_state_dict(self, state):
        self._count = state["count"]


class Slow(EMA):
    decay = 0.9999


class Wraps(Hook):
    def on_model_built(self, event):
        event.patch("*.mlp", lambda module: module)


class Undefined(Hook):
    option: "Nowhere" = None


not_a_hook = 3
'''
FORK = {"counter": "a_fork:StepCounter", "slow_ema": "a_fork:Slow", "wraps": "a_fork:Wraps"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(package, entries, source=SOURCE, version="1.0"):
        site, module = tmp_path / f"site-{package}-{version}", package.replace("-", "_")
        (info := site / f"{module}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}"
        )
        lines = entries if isinstance(entries, list) else map(" = ".join, entries.items())
        (info / "entry_points.txt").write_text("\n".join(["[megatron_bridge.hooks]", *lines]))
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        return site

    yield install
    for name in ("a_fork", "b_fork"):
        sys.modules.pop(name, None)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def counts(result):
    lines = (result.directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get("count") for line in lines]


def test_a_recipe_names_it_like_a_built_in_and_python_resumes_it(workspace, install):
    install("a-fork", FORK)
    first = Trainer(workspace.recipe({"hooks.counter.stride": 2})).fit()
    longer = workspace.recipe({"run_dir": first.directory, "train.train_iters": 6})
    second = Trainer(longer, [importlib.import_module("a_fork").StepCounter()]).fit()
    assert counts(second) == [2, 4, 6, 8, 9, 10]
    note = (second.directory / "recipe.yaml").read_text().splitlines()[0]
    assert note == "# These hooks were given in Python, and are not here: counter (StepCounter)"


def test_an_instance_takes_the_name_of_its_nearest_named_class(workspace, install):
    install("a-fork", FORK)
    install("b-fork", {"other": "b_fork:Slow"})
    slow = importlib.import_module("a_fork").Slow
    slower = type("Slower", (slow,), {"__module__": __name__})
    assert list(build_hooks(workspace.recipe(), [slower(), EMA()]))[-2:] == ["slow_ema", "ema"]
    assert "b_fork" not in sys.modules


def test_a_name_serves_as_a_type_too(workspace, install):
    install("a-fork", FORK)
    hooks = build_hooks(workspace.recipe({"hooks.a.type": "slow_ema", "hooks.b.type": "ema"}), ())
    assert (hooks["a"].decay, hooks["b"].decay) == (0.9999, 0.999)


def test_it_is_suggested_ordered_and_switched_off_without_an_import(workspace, install):
    install("a-fork", FORK)
    for entry in ({}, False):
        with pytest.raises(RecipeError, match="Did you mean counter"):
            build_hooks(workspace.recipe({"hooks.countre": entry}), ())
    hooks = build_hooks(workspace.recipe({"hooks.wraps": False}), [Hook(after="counter")])
    assert list(hooks)[-1] == "hook"
    assert "a_fork" not in sys.modules


def test_a_package_keeps_a_name_that_was_built_in_later(workspace, install):
    install("a-fork", dict.fromkeys(["signals", "sequence_length_warmup"], "a_fork:StepCounter"))
    assert type(build_hooks(workspace.recipe(), ())["signals"]) is BUILT_IN["signals"]
    named = {"hooks": {"signals": {"stride": 2}, "sequence_length_warmup": {"stride": 3}}}
    hooks = build_hooks(workspace.recipe(named), ())
    assert [hooks[name].stride for name in named["hooks"]] == [2, 3]
    assert type(hooks["signals_2"]) is BUILT_IN["signals"]


def test_check_the_schema_and_the_list_know_it(workspace, install):
    install("a-fork", FORK)
    assert "signals, counter\n" in run("check", workspace.file, "hooks.counter={}").stdout
    assert (
        "Did you mean stride"
        in run("check", workspace.file, "hooks.counter.strid=1", status=2).stderr
    )
    validator = jsonschema.Draft202012Validator(json.loads(run("schema").stdout))
    assert validator.is_valid({"hooks": {"counter": {"stride": 2}}})
    assert not validator.is_valid({"hooks": {"counter": {"strid": 2}}})
    assert (
        "counter  (from a-fork 1.0; on when named)\n    Count the steps.\n"
        "    options: stride\n    events:  StepEnd\n"
    ) in run("hooks").stdout
    assert "a_fork:StepCounter" in run("hooks", "counter").stdout


@pytest.mark.parametrize(
    ("value", "source", "message"),
    [
        ("b_fork:Slow", "import gone", "cannot be imported .*No module named 'gone'"),
        ("b_fork:Slow", "print('bye'); raise SystemExit", "cannot be imported .SystemExit"),
        ("b_fork:Missing", SOURCE, "has no attribute 'Missing'"),
        ("b_fork:Undefined", SOURCE, "'Nowhere' is not defined"),
        ("b_fork:not_a_hook", SOURCE, "is not a subclass of megatron_bridge.Hook"),
        ("b_fork", SOURCE, "is not of the form package.module:Class"),
    ],
    ids=["import", "exit", "attribute", "option", "no hook", "no class"],
)
def test_a_broken_one_harms_only_runs_that_name_it(workspace, install, value, source, message):
    install("a-fork", FORK)
    install("b-fork", {"broken": value}, source)
    assert "counter" in build_hooks(workspace.recipe({"hooks.counter": {}}), ())
    assert "b_fork" not in sys.modules
    with pytest.raises(RecipeError, match=f"^hooks.broken: b-fork 1.0 adds broken as .*{message}"):
        build_hooks(workspace.recipe({"hooks.broken": {}}), ())
    listed = run("hooks")
    assert "\ncounter  (" in listed.stdout
    assert "warning: b-fork 1.0 adds broken" in listed.stderr
    assert "StepCounter" in json.loads(run("schema").stdout)["$defs"]


def test_malformed_metadata_hides_no_other_package(workspace, install):
    install("a-fork", FORK)
    install("b-fork", ["no equals sign"])
    assert "counter" in build_hooks(workspace.recipe({"hooks.counter": {}}), ())


def test_two_packages_with_one_name_need_a_type(workspace, install):
    install("a-fork", FORK, version="0.9")
    install("a-fork", FORK)  # a second copy is no second package
    install("b-fork", {"counter": "b_fork:StepCounter"})
    with pytest.raises(RecipeError, match=r"a-fork 1\.0 and b-fork 1\.0 each add .* b_fork:StepC"):
        build_hooks(workspace.recipe({"hooks.counter": {}}), ())
    chosen = {"hooks.counter.type": "b_fork:StepCounter", "hooks.slow_ema": {}}
    assert type(build_hooks(workspace.recipe(chosen), ())["counter"]).__module__ == "b_fork"


def test_a_built_in_keeps_its_name_and_a_run_that_has_it_is_told(workspace, install, notices):
    install("a-fork", {"ema": "a_fork:Slow"})
    advice = "To use the package's, set hooks.ema.type=a_fork:Slow"
    Trainer(workspace.recipe({"train.train_iters": 1})).fit()
    assert advice not in notices.text
    Trainer(workspace.recipe({"train.train_iters": 1, "hooks.ema": {}})).fit()
    assert advice in notices.text
    assert "a_fork" not in sys.modules


@pytest.mark.slow
def test_a_checkpoint_imports_it_only_if_trusted_and_resumes_without_it(workspace, install):
    site = install("a-fork", FORK)
    settings = {"data.split": [9, 1], "run_dir": workspace.folder / "run", "hooks.counter": {}}
    directory = Trainer(workspace.recipe(settings)).fit().directory
    del sys.modules["a_fork"]
    metrics = evaluate_checkpoint(directory)
    assert "a_fork" not in sys.modules
    assert evaluate_checkpoint(directory, trust_code=True) == metrics
    assert sys.modules.pop("a_fork")

    shutil.rmtree(site)
    assert evaluate_checkpoint(directory, trust_code=True) == metrics
    settings["train.train_iters"] = 5
    with pytest.raises(RecipeError, match=r"no hook is called counter.* that package installed"):
        Trainer(workspace.recipe(settings)).fit()
    resumed = Trainer(workspace.recipe(settings | {"hooks.counter": False})).fit()
    assert counts(resumed) == [1, 2, 3, 4, None]


def test_the_list_has_every_built_in_at_80_columns_and_needs_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "megatron_bridge", "hooks"],
        env={name: value for name, value in os.environ.items() if name != "COLUMNS"},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = done.stdout.splitlines()
    assert {line.split()[0] for line in lines if "  (built in; " in line} == set(BUILT_IN)
    assert "evaluation  (built in; on by default given validation or test data)" in lines
    assert max(map(len, lines)) <= 80
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_one_hook_is_shown_in_full(workspace, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in BUILT_IN:
        assert max(map(len, run("hooks", name).stdout.splitlines())) <= 80
    shown = run("hooks", "ema").stdout
    assert "    decay: 0.999  # number\n        The share of the average" in shown
    assert "megatron_bridge.hooks:EMA" in shown
    assert "decay_at(updates)" in shown
    assert "every:" not in run("hooks", "spike_guard").stdout  # which it would refuse
    own = run("hooks", f"{workspace.write('mine.py', SOURCE)}:StepCounter").stdout
    assert "And say so." in own
    assert "stride: 1  # integer\n        What a step adds." in own
    assert "Did you mean checkpoint" in run("hooks", "checkpiont", status=2).stderr
