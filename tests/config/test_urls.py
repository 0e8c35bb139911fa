"""A URL is refused wherever a local path is expected."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_bridge import (
    Hook,
    InputError,
    Recipe,
    RecipeError,
    evaluate_checkpoint,
    export_checkpoint,
    generate_text,
    hooks,
)
from megatron_bridge.cli import app
from megatron_bridge.config.descriptions import describe_options
from megatron_bridge.planning.plan import check_apart_from_data

URLS = ["s3://bucket/run", "GS://b", "file:///tmp/x", "simplecache::s3://b", Path("s3://b/run")]
KEYS = ["run_dir", "model.pretrained", "data.cache_dir", "data.tokenizer"]
KEYS += ["data.chat_template"]
KEYS += [
    f"hooks.{name}.{option.name}"
    for name, kind in hooks.BUILT_IN.items()
    for option in describe_options(kind)
    if option.type.startswith("path")
]


@pytest.mark.parametrize("key", KEYS)
def test_in_a_recipe(workspace, key):
    for url in URLS:
        with pytest.raises(RecipeError, match=f"{key.split('.')[0]}.*(not a URL|addresses)"):
            check_apart_from_data(workspace.recipe({key: url}), 1)


def test_in_references_and_in_python(workspace):
    class Files(Hook):
        one: Path | None = None
        many: set[Path] = set()  # noqa: RUF012

    values = Recipe.load(workspace.file).to_dict()
    for make in (
        lambda: Recipe.load("https://host.invalid/recipe.yaml"),
        lambda: Recipe.load(workspace.write("child.yaml", "base: s3://b/recipe.yaml\nseed: 1")),
        lambda: Recipe.load(workspace.file, ["init_from=megatron:s3://b/run"]),
        lambda: Recipe.load(workspace.file, ["model.family=s3://b/model.py:build"]),
        lambda: Recipe.from_dict(values | {"run_dir": Path("s3://b/run")}),
        lambda: Files(one=Path("s3://b/file")),
        lambda: Files(many=["a", "s3://b/file"]),
    ):
        with pytest.raises(RecipeError, match="not a URL"):
            make()


def test_what_is_no_local_path_or_no_url_is_kept(workspace):
    folder = workspace.folder
    recipe = workspace.recipe(
        {"run_dir": folder / "s3:/bucket", "init_from": f"megatron:{folder}"},
        {"data.train": "hf://datasets/org/name", "data.cache_dir": "at-12:30/cache"},
    )
    assert (recipe.run_dir, recipe.init_from.path) == (folder / "s3:/bucket", folder)
    assert recipe.data.train[0].path == "hf:org/name"
    assert Recipe.from_dict(recipe.to_dict()) == recipe
    assert hooks.MLflow(tracking_uri="http://127.0.0.1:5000").tracking_uri.startswith("http://")


@pytest.mark.parametrize(
    "line",
    [
        *["init URL", "init --finetune URL", "train URL", "check URL", "doctor URL"],
        *["export run URL", "export run out --tokenizer URL", "report run -o URL"],
        "prepare tiny --megatron URL",
    ],
)
def test_as_an_argument(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, line.replace("URL", "s3://bucket/x").split())
    assert result.exit_code == 2
    assert "expected a local path, not a URL (s3://...)" in result.output
    assert list(tmp_path.iterdir()) == []


def test_in_the_functions_that_open_a_checkpoint(workspace):
    class Exports(Hook):
        def on_train_start(self, event):
            event.run.export_at_end("s3://b/out")

    for call in (
        lambda: export_checkpoint("file:///run", "out"),
        lambda: export_checkpoint("run", Path("s3://b/out")),
        lambda: generate_text("file:///run", "text"),
        lambda: evaluate_checkpoint("file:///run"),
        lambda: workspace.fit(hooks=[Exports()]),
    ):
        with pytest.raises(InputError, match="not a URL"):
            call()
