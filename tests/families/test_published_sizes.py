"""The configs of real models pass `check`, and the families' defaults are transformers'."""

import json

import pytest
import torch
import transformers
from published_configs import PUBLISHED

from megatron_bridge import Recipe
from megatron_bridge.cli.plan_report import PlanReport
from megatron_bridge.config.sections.model_comparison import differences
from megatron_bridge.families.catalog import BUILT_IN
from megatron_bridge.models.export_family import family_to_export
from megatron_bridge.planning.preview import preview

RECIPE = """
run_dir: run
model: {pretrained: base}
data: {train: train.txt, tokenizer: bytes}
train: {train_iters: 1, global_batch_size: 1, micro_batch_size: 1}
"""


def recipe_of(workspace, fields):
    workspace.write("base/config.json", json.dumps(fields))
    return Recipe.load(workspace.write("published.yaml", RECIPE))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_check_counts_transformers_parameters(workspace, name):
    recipe = recipe_of(workspace, PUBLISHED[name])
    config = transformers.AutoConfig.from_pretrained(workspace.folder / "base").get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    count = sum(each.numel() for each in theirs.parameters())
    print(f"{name}: {count:,} parameters")
    assert recipe.model.is_built_in
    assert f" {count:,} parameters " in str(PlanReport(preview(recipe, 1, read_data=False)))
    assert family_to_export(recipe.model)[0].model_type == config.model_type
    assert Recipe.load(workspace.write("stored.yaml", recipe.to_yaml())) == recipe


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "esm2"])
def test_a_field_that_is_left_out_has_transformers_default(workspace, name):
    model_type = BUILT_IN[name].model_type
    bare = recipe_of(workspace, {"model_type": model_type}).model
    whole = recipe_of(workspace, transformers.AutoConfig.for_model(model_type).to_dict()).model
    assert differences(bare, whole) == []
    assert (bare.vocab_size, bare.positions) == (whole.vocab_size, whole.positions)
