"""Someone else's run: its code needs trust, and nothing in it diverts a write or a read."""

import json
import os
import shutil

import pytest
from support import Workspace, read_metrics
from typer.testing import CliRunner

from megatron_bridge import InputError, Recipe, Trainer, evaluate_checkpoint, export_checkpoint
from megatron_bridge.checkpoint.manifest import read_manifest, write_manifest
from megatron_bridge.cli import app
from megatron_bridge.config.loading import to_yaml
from megatron_bridge.config.secrets import masked
from megatron_bridge.config.yaml_text import format_yaml, read_yaml
from megatron_bridge.hooks import LoRA
from megatron_bridge.testing import Interrupt

CODE = """
from pathlib import Path
Path(__file__).with_name("ran").touch()

def samples():
    return [{"tokens": [1] * 16, "labels": [2] * 16}] * 40

def shares(sources):
    return [1] * len(sources)
"""
SETTINGS = {"data.split": [9, 1], "model.num_layers": 1}


@pytest.fixture(scope="module")
def trained(shared_workspace):
    return shared_workspace.fit(SETTINGS, hooks=[LoRA(), Interrupt(at=2)])[0].result.directory


@pytest.fixture
def run(trained, tmp_path):
    """A copy, whose recipe still names the original as its `run_dir`."""
    return shutil.copytree(trained, tmp_path / "theirs")


@pytest.fixture
def outside(tmp_path):
    """A folder of the user's, which must be the same after the test."""
    folder = tmp_path / "outside"
    (folder / "empty").mkdir(parents=True)
    (folder / "file").write_text('{"step": 9, "mine": 1}\n')

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    yield folder
    assert contents() == before


def checkpoint_of(run):
    return run / "checkpoints/step_00000002"


def plant(run, **sections):
    manifest = read_manifest(checkpoint_of(run))
    for name, changes in sections.items():
        manifest.recipe[name] |= changes
    write_manifest(checkpoint_of(run), manifest)
    (run / "recipe.yaml").write_text(to_yaml(manifest.recipe))


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("section", "changes", "needs_trust"),
    [
        ("data", '{"train": "CODE:samples"}', {"data", "eval"}),
        ("data", '{"valid": "CODE:samples/.", "split": null}', {"data", "eval"}),
        ("data", '{"blend": "CODE:shares"}', {"data"}),
        ("model", '{"family": "CODE:samples", "options": {}}', {"eval"}),
        ("loss", '{"terms": {"mine": {"type": "CODE:samples"}}}', {"eval"}),
        ("loss", '{"terms": {"distillation": {"teacher": "CODE:samples"}}}', {"eval"}),
        ("hooks", '{"mine": {"type": "CODE:samples"}}', set()),
    ],
)
def test_no_command_imports_stored_code_unasked(run, tmp_path, section, changes, needs_trust):
    code = Workspace(tmp_path).write("theirs.py", CODE)
    plant(run, **{section: json.loads(changes.replace("CODE", str(code)))})
    commands = {"data": [], "eval": ["--samples=1"], "inspect": [], "report": []}
    results = {name: invoke(name, run, *more) for name, more in commands.items()}
    assert {name for name, each in results.items() if each.exit_code} == needs_trust
    assert all("--trust-code" in results[name].stderr for name in needs_trust)
    invoke("export", run, tmp_path / "out", "--format=megatron")
    assert not (tmp_path / "ran").exists()


def test_code_runs_if_it_is_trusted_or_the_user_names_it(run, tmp_path):
    source = f"{Workspace(tmp_path).write('theirs.py', CODE)}:samples"
    plant(run, data={"train": source})
    for arguments in ([run, "--trust-code"], [run, f"data.train={source}"], [run / "recipe.yaml"]):
        assert "from samples" in invoke("data", *arguments).stdout
    assert (tmp_path / "ran").exists()


def test_no_stored_interpolation_is_filled_in_unasked(run, tmp_path, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "not-for-them")
    plant(run, loss={"terms": {"z_loss": {"weight": "${oc.env:THEIR_KEY}"}}})
    with pytest.raises(InputError, match=r"secret loss.terms.z_loss.weight.*--trust-code"):
        evaluate_checkpoint(run)
    assert evaluate_checkpoint(run, ["loss.terms.z_loss.weight=0"], samples=1)["step"] == 2

    stored = read_yaml(run / "recipe.yaml")
    planted = [
        {"data": stored["data"] | {"train": "/${oc.env:THEIR_KEY}"}},
        {"base": str(Workspace(tmp_path).file)},
    ]
    for changes in planted:
        (run / "recipe.yaml").write_text(format_yaml(stored | changes))
        refused = invoke("data", run)
        assert (refused.exit_code, "--trust-code" in refused.stderr) == (2, True)
        assert invoke("report", run).exit_code == 0
        assert "not-for-them" not in refused.stderr + (run / "report.html").read_text()
    assert invoke("data", run, "--trust-code").exit_code == 0


def test_planning_reads_no_variable_that_the_folders_recipe_names(run, trained, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "never-resolved")
    stored = read_yaml(run / "recipe.yaml") | {"hooks": {"a": {"key": "${oc.env:THEIR_KEY}"}}}
    (run / "recipe.yaml").write_text(format_yaml(stored))
    assert invoke("eval", run, "--samples=1").exit_code == 0
    assert invoke("check", trained / "recipe.yaml", f"run_dir={run}").exit_code == 0
    assert masked("never-resolved") == "never-resolved"  # a resolved secret would be masked


@pytest.mark.parametrize("trust", [[], ["--trust-code"]])
def test_stored_folders_are_not_written_to(run, trained, outside, tmp_path, trust):
    plant(run, data={"cache_dir": str(outside / "empty")})
    assert invoke("data", run, *trust).exit_code == 0
    history = (trained / "history.jsonl").read_bytes()
    seen = tmp_path / "seen.py"
    seen.write_text(
        "from megatron_bridge import Hook\nclass Where(Hook):\n"
        "    def on_setup(self, event): (event.run.directory / 'was-here').touch()"
    )
    assert invoke("eval", run, f"hooks.a.type={seen}:Where", "--samples=1", *trust).exit_code == 0
    assert ((run / "was-here").exists(), (trained / "was-here").exists()) == (True, False)
    assert (trained / "history.jsonl").read_bytes() == history
    assert invoke("data", run, f"data.cache_dir={tmp_path / 'mine'}", *trust).exit_code == 0
    assert any((tmp_path / "mine").iterdir())


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_in_the_folder_divert_no_write(run, outside, tmp_path, link):
    files = ["metrics.jsonl", "metrics.discarded.jsonl", "history.jsonl", "timing.csv"]
    for name in (*files, "tracking_id", "report.html"):
        (run / name).unlink(missing_ok=True)
        link(outside / "file", run / name)
    for name in ("tensorboard", "traces"):
        (run / name).symlink_to(outside / "empty")
    (run / "checkpoints").rename(tmp_path / "scratch")
    (run / "checkpoints").symlink_to(tmp_path / "scratch")
    assert invoke("report", run).exit_code == 0
    assert ("mine" in (run / "report.html").read_text()) == (link is os.link)
    hooks = {"timing": {}, "tensorboard": {}, "pipeline_trace": {"steps": [3]}, "lora": {}}
    Trainer(Recipe.load(run / "recipe.yaml", {"run_dir": run, "hooks": hooks})).fit()
    assert [line["step"] for line in read_metrics(run)] == [3, 4]
    assert (tmp_path / "scratch/step_00000004").is_dir()
    assert len((run / "tracking_id").read_text().strip()) == 32
    assert any((run / "traces").iterdir())
    assert any((run / "tensorboard").iterdir())


def test_a_link_diverts_no_export_and_no_named_report(run, outside):
    (run / "export").symlink_to(outside / "empty")
    with pytest.raises(InputError, match="export is a link"):
        export_checkpoint(run, run / "export/model")
    hooks = {"export": {}, "lora": {}}
    with pytest.raises(InputError, match="export is a link"):
        Trainer(Recipe.load(run / "recipe.yaml", {"run_dir": run, "hooks": hooks})).fit()
    assert "export is a link" in invoke("report", run, "-o", run / "export/a.html").stderr


@pytest.mark.parametrize("name", ["manifest.json", "index.json", "rank_00000.bin"])
def test_a_part_outside_the_checkpoint_is_not_read(run, trained, tmp_path, name):
    (checkpoint_of(run) / name).unlink()
    (checkpoint_of(run) / name).symlink_to(checkpoint_of(trained) / name)
    recipe = run / "recipe.yaml"
    for arguments in (
        ["eval", run],
        ["export", run, tmp_path / "out"],
        ["generate", run, "a"],
        ["inspect", run],
        ["data", run],
        ["train", recipe, f"run_dir={run}"],
        ["train", recipe, f"run_dir={tmp_path / 'new'}", f"init_from={run}"],
    ):
        refused = invoke(*arguments)
        assert refused.exit_code
        assert "is not a file inside" in refused.output


def test_a_checkpoint_in_the_hubs_cache_is_read(trained, tmp_path):
    blobs = shutil.copytree(checkpoint_of(trained), tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert invoke("inspect", snapshot).exit_code == 0


def test_a_megatron_record_names_no_file_outside(trained, tmp_path):
    out = export_checkpoint(trained, tmp_path / "out", format="megatron")
    (out / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    arguments = ["check", trained / "recipe.yaml", f"run_dir={tmp_path / 'new'}"]
    (out / "__0_0.distcp").symlink_to(tmp_path / "_0.distcp")
    assert "is not a file inside" in invoke(*arguments, f"init_from=megatron:{out}").stderr
    (out / "__0_0.distcp").unlink()
    metadata = out / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    assert "is not a file inside" in invoke(*arguments, f"init_from=megatron:{out}").stderr


def test_a_teacher_brings_no_kernel_from_the_hub(run, tmp_path):
    Workspace(tmp_path).write("teacher/model.safetensors", "")
    (tmp_path / "teacher/config.json").write_text('{"attn_implementation": "someone/kernel"}')
    plant(run, loss={"terms": {"distillation": {"teacher": str(tmp_path / "teacher")}}})
    with pytest.raises(InputError, match="asks for code from the hub"):
        evaluate_checkpoint(run)


def test_a_stored_tracking_id_is_a_plain_name(run):
    (run / "tracking_id").write_text("../../outside")
    hooks = {"tensorboard": {}, "lora": {}}
    Trainer(Recipe.load(run / "recipe.yaml", {"run_dir": run, "hooks": hooks})).fit()
    assert (run / "tracking_id").read_text().strip().isalnum()


def test_a_report_leaves_out_a_recipe_that_is_past_the_limits(run):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    (run / "recipe.yaml").write_text("\n".join(["a0: &a0 [bomb]", *levels]))
    assert invoke("report", run).exit_code == 0
    assert "bomb" not in (run / "report.html").read_text()


WIDE = "weight" + "".join(f" * weight{'.unsqueeze(-1)' * 2 * n}" for n in range(1, 4))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("weight" + " + weight" * 100_000, "limit of 10,000 characters"),
        (WIDE, "intermediate result is past the limit"),
        ("-" * 9000 + "weight", "cannot be merged"),
        ("weight +", "cannot be merged"),
        ("__import__('os').getcwd()", "is not allowed"),
    ],
    ids=["long", "wide", "deep", "broken", "code"],
)
def test_a_stored_merge_formula_is_bounded(run, tmp_path, formula, message):
    manifest = read_manifest(checkpoint_of(run))
    merges = dict.fromkeys(manifest.merges, ({"weight": formula},))
    write_manifest(checkpoint_of(run), manifest.model_copy(update={"merges": merges}))
    with pytest.raises(InputError, match=message):
        export_checkpoint(run, tmp_path / "out")
