"""Families that other packages add, from real dist-info folders."""

import shutil
import sys
import tomllib

import pytest
import torch
from family_models import TOLERANCE, gaps_to_transformers, one_step
from jobs import ROOT
from pretrained_models import GROUPED, Batches, load, save_model, tensors_in, their_loss
from support import fit, same_weights

from megatron_bridge import Recipe, RecipeError
from megatron_bridge.families import catalog

EXAMPLE = ROOT / "examples/own_family"
ARCEE = "arcee", GROUPED | {"pad_token_id": None, "mlp_bias": False}
START = "from dataclasses import replace\nfrom megatron_bridge.families import LLAMA\n"
WITH_A_CLASS = """
from dataclasses import replace
from arcee_family import ARCEE
from layer_classes import ReluSquared

FAMILY = replace(
    ARCEE,
    layers={"mlp": ReluSquared},
    layer_modules={**ARCEE.layer_modules, "mlp.up": "mlp.up_proj", "mlp.down": "mlp.down_proj"},
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entries, source="", package="a-family"):
        (info := tmp_path / package / f"{package.replace('-', '_')}-1.0.dist-info").mkdir(
            parents=True
        )
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0")
        lines = [f"[{catalog.GROUP}]", *map(" = ".join, entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        shutil.copy(EXAMPLE / "arcee_family.py", info.parent)
        (info.parent / "a_family.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)

    yield install
    catalog._installed_family.cache_clear()
    for name in "a_family", "arcee_family":
        sys.modules.pop(name, None)


def the_examples_entry_points():
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return project["entry-points"][catalog.GROUP]


def test_the_example_is_one_short_file_and_the_trainer_does_not_know_it():
    (file,) = EXAMPLE.glob("*.py")
    assert len(file.read_text().splitlines()) < 100
    assert not any("arcee" in each.read_text().lower() for each in ROOT.glob("megatron_*/**/*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["by its traits", "with a class of its own"])
def test_a_variant_of_llama_is_imported_and_exported(workspace, install, how):
    if how == "by its traits":
        install(the_examples_entry_points())
    else:
        install({"arcee": "a_family:FAMILY"}, WITH_A_CLASS)
    folder = save_model(ARCEE, workspace.folder / "base")
    recipe, hooks = one_step(workspace, folder, {"hooks.export": True})
    assert recipe.model.family == "arcee"
    assert max(gaps_to_transformers(folder, recipe, fit(recipe, hooks)).values()) < TOLERANCE
    out, tokens = recipe.run_dir / "export", torch.arange(20)[None]
    assert same_weights(tensors_in(out), tensors_in(folder))
    assert torch.equal(load(out)(tokens).logits, load(folder)(tokens).logits)


@pytest.mark.slow
def test_the_examples_recipe_trains_from_scratch_and_exports(workspace, install):
    install(the_examples_entry_points())
    small = {"run_dir": workspace.folder / "run", "train.train_iters": 2, "model.seq_length": 16}
    data = {
        "data": {
            "train": workspace.folder / "train.txt",
            "valid": workspace.text_of(4),
            "split": None,
        }
    }
    (run,) = fit(Recipe.load(EXAMPLE / "recipe.yaml", small | data), [Batches()])
    model = load(run.result.directory / "export")
    assert type(model).__name__ == "ArceeForCausalLM"
    assert run.column("val/loss") == pytest.approx([their_loss(model, run.seen, "valid")], abs=1e-5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("FAMILY = 3", "which is not a megatron_bridge.families.Family"),
        ("import nowhere", "cannot be imported .*nowhere"),
        (START + "FAMILY = replace(LLAMA, name='other')", "has the name other"),
        (START + "FAMILY = replace(LLAMA, name='mine')", "has the model_type of the family llama"),
        (
            START + "FAMILY = replace(LLAMA, name='mine', activation='swish')",
            "activation is 'swish'",
        ),
        (START + "FAMILY = replace(LLAMA, name='mine', layers={'ffn': int})", "layers has 'ffn'"),
    ],
)
def test_a_faulty_family_is_named_and_spoils_no_other(workspace, install, source, message):
    install({"mine": "a_family:FAMILY"}, source)
    with pytest.raises(RecipeError, match=f"model.family: .*a-family 1.0.*{message}"):
        workspace.recipe({"model.family": "mine"})
    assert workspace.recipe().model.family == "llama"


def test_a_family_without_a_model_type_is_not_exported_as_its_base(workspace, install):
    source = START + "FAMILY = replace(LLAMA, name='mine', activation='relu', model_type=None)"
    install({"mine": "a_family:FAMILY"}, source)
    with pytest.raises(Exception, match="transformers has no model of the family mine"):
        workspace.fit({"model.family": "mine", "hooks.export": True})
