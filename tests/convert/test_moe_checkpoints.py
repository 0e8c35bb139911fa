"""A model with experts at a resume, an import and an export."""

from types import SimpleNamespace

import pytest
from pretrained_models import recipe_for, save_model

from megatron_bridge import InputError
from megatron_bridge.convert.export_checks import ModelContents
from megatron_bridge.planning.plan import make_plan
from megatron_bridge.planning.resume_checks import _refused_at_resume, check_weights_fit

EXPERTS = {"model.moe": {"num_experts": 4}}


@pytest.mark.parametrize("format", ["huggingface", "peft", "megatron"])
def test_no_format_takes_experts(workspace, format):
    recipe = workspace.recipe(EXPERTS).to_dict()
    contents = ModelContents(
        recipe=recipe, vocab_size=257, shapes={}, trained=(), patches=(), merges={}
    )
    with pytest.raises(InputError, match=r"a model with experts \(model.moe\)"):
        contents.check(format, ignore_patches=False)


def test_a_pretrained_model_gives_experts_its_sizes_but_no_weights(workspace):
    folder = save_model("llama2", workspace.folder / "model")
    with pytest.raises(InputError, match="has no weights for experts"):
        recipe_for(workspace, folder, EXPERTS)
    assert recipe_for(workspace, folder, EXPERTS, {"model.load_weights": False}).model.moe


def test_only_the_weight_of_the_balancing_loss_may_change(workspace):
    def plan(**changes):
        made = make_plan(workspace.recipe({"model.moe": {"num_experts": 4, **changes}}), (), 1)
        return made.recipe, made.corpus

    stored = SimpleNamespace(
        recipe=plan()[0].to_dict(), vocab_size=257, tokenizer="bytes", data={}, feed=None
    )
    assert not list(_refused_at_resume(*plan(aux_loss_coeff=0.1), stored))
    check_weights_fit(*plan(aux_loss_coeff=0.1), workspace.folder, stored)
    assert list(_refused_at_resume(*plan(router_topk=1), stored))
    with pytest.raises(InputError, match="router_topk"):
        check_weights_fit(*plan(router_topk=1), workspace.folder, stored)
