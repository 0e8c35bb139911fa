"""A secret reaches its hook as a value, and everything else as a reference."""

import json
import pickle
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Probe, command, fit

from megatron_bridge import Recipe, RecipeError, Trainer, evaluate_checkpoint
from megatron_bridge.checkpoint.manifest import read_manifest, write_manifest
from megatron_bridge.config.secret_references import escape, interpolations, unescape
from megatron_bridge.config.secrets import masked
from megatron_bridge.testing import Interrupt

VALUE, OTHER = "first-9f3kq7", "second-x81mzp"

HOOKS = """
from pathlib import Path
from megatron_bridge import Hook

class Client(Hook):
    api_key: str = ""
    url: str = ""
    retries: int = 0
    credentials: Path | None = None
    fails: bool = False

    def on_model_built(self, event):
        Path(__file__).with_name(f"got-{event.run.ranks.rank}").write_text(self.api_key)
        if self.fails:
            raise RuntimeError(f"cannot reach {self.url}")
"""

MODEL = """
import os, torch

def build(a):
    assert a == os.environ["MY_KEY"]
    return torch.nn.Embedding(257, 257)
"""


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    for name in ("MY_KEY", "PLAIN_NAME"):
        monkeypatch.setenv(name, VALUE)
    monkeypatch.setenv("HOST", "example.com")
    monkeypatch.setenv("DATABASE", f"postgresql://me:{VALUE}@db/runs")
    monkeypatch.setenv("JSON_SECRET", json.dumps([VALUE]))
    monkeypatch.delenv("UNSET", raising=False)


def client(workspace, **options):
    kind = f"{workspace.write('clients.py', HOOKS)}:Client"
    return {"hooks.client": {"type": kind, "api_key": "${oc.env:MY_KEY}", **options}}


def files_holding(text, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("written", "value", "stored"),
    [
        ({"api_key": "${oc.env:PLAIN_NAME}"}, {"api_key": VALUE}, None),
        ({"note": "${oc.env:MY_KEY}"}, {"note": VALUE}, None),
        ({"uri": "${oc.env:DATABASE}"}, {"uri": f"postgresql://me:{VALUE}@db/runs"}, None),
        ({"headers": [{"X": "a ${oc.env:PLAIN_NAME}"}]}, {"headers": [{"X": f"a {VALUE}"}]}, None),
        ({"args": ["--token", "${oc.env:PLAIN_NAME}"]}, {"args": ["--token", VALUE]}, None),
        ({"token": "${oc.env:UNSET,${oc.env:PLAIN_NAME}}"}, {"token": VALUE}, None),
        ({"token": "${oc.env:UNSET,null}"}, {"token": None}, None),
        ({"token": "${oc.env:UNSET,'a}b'}"}, {"token": "a}b"}, None),
        ({"all": "${oc.decode:${oc.env:JSON_SECRET}}"}, {"all": [VALUE]}, None),
        ({"a": r"\${x} \\${oc.env:MY_KEY}"}, {"a": "${x} \\" + VALUE}, None),
        (
            {"url": "https://${oc.env:HOST}:${oc.env:PLAIN_NAME}@${oc.env:HOST}/${seed}"},
            {"url": f"https://example.com:{VALUE}@example.com/7"},
            {"url": "https://example.com:${oc.env:PLAIN_NAME}@example.com/7"},
        ),
        (
            {"a": "${oc.env:PLAIN_NAME}", "password": "${.a}", "c": "<${hooks.secret.password}>"},
            {"a": VALUE, "password": VALUE, "c": f"<{VALUE}>"},
            dict.fromkeys(["a", "password"], "${oc.env:PLAIN_NAME}")
            | {"c": "<${oc.env:PLAIN_NAME}>"},
        ),
        (
            {"a": {1: "${oc.env:MY_KEY}"}, "b": "${.a}"},
            {"a": {1: VALUE}, "b": {1: VALUE}},
            {"a": {"1": "${oc.env:MY_KEY}"}, "b": {"1": "${oc.env:MY_KEY}"}},
        ),
        ({"name": "MY_KEY", "a": "${oc.env:${.name}}"}, {"name": "MY_KEY", "a": VALUE}, None),
        ({"host": "${oc.env:HOST}"}, {"host": "example.com"}, {"host": "example.com"}),
    ],
)
def test_every_form_is_stored_as_a_reference(shared_workspace, written, value, stored):
    recipe = shared_workspace.recipe({"seed": 7, "hooks.secret": written})
    assert recipe.hooks["secret"] == value
    assert recipe.to_dict()["hooks"]["secret"] == (stored or written)
    assert VALUE not in recipe.to_yaml() + recipe.to_json()
    copies = [
        pickle.loads(pickle.dumps(recipe)),
        Recipe.from_dict(json.loads(json.dumps(recipe.to_dict()))),
        Recipe.load(shared_workspace.write("saved.yaml", recipe.to_yaml())),
    ]
    for copy in copies:
        assert copy.to_dict() == recipe.to_dict()
        assert json.dumps(copy.hooks) == json.dumps(recipe.hooks)


def test_the_working_directory_and_an_escaped_reference_are_no_secrets(workspace, monkeypatch):
    monkeypatch.setenv("PWD", "/here")
    overrides = ["hooks.a.out=${oc.env:PWD}/out", r"hooks.a.token=\${oc.env:MY_KEY}"]
    recipe = Recipe.load(workspace.file, overrides)
    assert recipe.to_dict()["hooks"]["a"] == {"out": "/here/out", "token": "${oc.env:MY_KEY}"}
    assert Recipe.load(workspace.write("saved.yaml", recipe.to_yaml())) == recipe


@given(st.text("\\${}" + string.ascii_lowercase[:2]))
def test_escaped_text_has_no_interpolation_and_is_read_back(text):
    assert not list(interpolations(escape(text)))
    assert unescape(escape(text)) == text


def test_errors_show_the_reference(workspace):
    with pytest.raises(RecipeError, match=r"retries: .* not '\$\{oc.env:MY_KEY\}'"):
        Trainer(workspace.recipe(client(workspace, retries="${oc.env:MY_KEY}"))).fit()
    with pytest.raises(RecipeError, match=r"api_key: cannot fill in \$\{oc.env:UNSET\}"):
        workspace.recipe(client(workspace, api_key="${oc.env:UNSET}"))
    settings = client(workspace, url="https://example.com/${oc.env:MY_KEY}", fails=True)
    failed = command("train", workspace.write("a.yaml", workspace.recipe(settings).to_yaml()))
    assert failed.returncode == 1
    assert "cannot reach https://example.com/${oc.env:MY_KEY}" in failed.stderr
    assert VALUE not in failed.stderr
    assert files_holding(VALUE, workspace.folder / f"run{workspace.runs}") == []


class Masks(Probe):
    def on_train_start(self, event):
        self._seen.append(masked(VALUE))


@pytest.mark.slow
def test_ranks_get_the_value_and_a_new_value_is_no_change(workspace, monkeypatch, notices):
    settings = client(workspace, credentials="${oc.env:MY_KEY}") | {"data.split": [9, 1]}
    settings |= {"run_dir": workspace.folder / "run", "hooks.tensorboard": {}, "hooks.export": {}}
    first = fit(workspace.recipe(settings), [Interrupt(at=2), Masks()], nproc=2)
    assert [(workspace.folder / f"got-{rank}").read_text() for rank in (0, 1)] == [VALUE] * 2
    assert first[1].seen == ["${oc.env:MY_KEY}"]

    monkeypatch.setenv("MY_KEY", OTHER)
    run = Trainer(Recipe.load(settings["run_dir"] / "recipe.yaml")).fit().directory
    assert (workspace.folder / "got-0").read_text() == OTHER
    assert "ranks: 2 -> 1" in notices.text
    assert "hooks.client" not in notices.text
    assert command("report", run).returncode == 0
    assert files_holding(VALUE, run) == files_holding(OTHER, run) == []
    assert {"recipe.yaml", "manifest.json"} <= {*files_holding("${oc.env:MY_KEY}", run)}

    monkeypatch.setenv("MY_KEY", "third-value")
    evaluate_checkpoint(run)
    assert (workspace.folder / "got-0").read_text() == OTHER
    evaluate_checkpoint(run, trust_code=True)
    assert (workspace.folder / "got-0").read_text() == "third-value"


def test_a_stored_value_resumes_unprinted(workspace, notices):
    """The first release stored values, as this one does for a secret that is written out."""
    old, new = "older-secret-1", "newer-secret-2"
    here = {"run_dir": workspace.folder / "run", "hooks.console": {}}
    settings = client(workspace, api_key=old, url=f"https://example.com/{old}")
    (first,) = workspace.fit(settings, here, hooks=[Interrupt(at=2)])
    assert "hooks.client.api_key looks like a secret" in notices.text

    literal = client(workspace, api_key=new, url="https://example.com/${oc.env:MY_KEY}")
    file = workspace.write("literal.yaml", workspace.recipe(literal, here).to_yaml())
    checked = command("check", file)
    assert "hooks.client.api_key: *** -> ***" in checked.stdout
    assert "looks like a secret" in checked.stderr

    manifest = read_manifest(first.checkpoint())
    manifest.recipe["hooks"]["client"]["gone"] = {"password": old}
    write_manifest(first.checkpoint(), manifest)
    settings = client(workspace, url="https://example.com/${oc.env:MY_KEY}")
    assert workspace.fit(settings, here)[0].result.step == 4
    assert "hooks.client.gone.password: *** -> unset" in notices.text
    assert "api_key:" not in notices.text
    for secret in (old, new, VALUE):
        assert secret not in notices.text + checked.stdout + checked.stderr


def test_a_custom_models_secret_may_change_between_jobs(workspace, monkeypatch):
    builder = workspace.write("model.py", MODEL)
    model = {"family": f"{builder}:build", "seq_length": 16, "options": {"a": "${oc.env:MY_KEY}"}}
    values = workspace.recipe().to_dict() | {"model": model}
    Trainer(Recipe.from_dict(values), [Interrupt(at=2)]).fit()
    monkeypatch.setenv("MY_KEY", OTHER)
    result = Trainer(Recipe.from_dict(values)).fit()
    assert (result.step, files_holding(VALUE, result.directory)) == (4, [])


def test_a_run_that_finished_without_checkpoints_is_recognised(workspace, monkeypatch):
    for name, earlier in {"reference": "${oc.env:MY_KEY}", "value": "the-value-itself"}.items():
        here = {"run_dir": workspace.folder / name, "hooks.checkpoint": False}
        monkeypatch.setenv("MY_KEY", VALUE)
        Trainer(workspace.recipe(client(workspace, api_key=earlier), here)).fit()
        monkeypatch.setenv("MY_KEY", OTHER)
        assert "already" in Trainer(workspace.recipe(client(workspace), here)).fit().reason
