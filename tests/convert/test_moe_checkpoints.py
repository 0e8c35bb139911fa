"""A model with experts at a resume, an import and an export."""

import pytest
from pretrained_models import Batches, load, recipe_for, save_model, their_loss

from megatron_bridge import InputError
from megatron_bridge.checkpoint.manifest import read_manifest
from megatron_bridge.planning.from_checkpoint.resume_checks import (
    _refused_at_resume,
    check_weights_fit,
)
from megatron_bridge.planning.plan import make_plan

EXPERTS = {"model.moe": {"num_experts": 4}}
FROM_SCRATCH = {
    "MixtralForCausalLM": {},
    "Qwen3MoeForCausalLM": {"qk_layernorm": True, "moe.layer_freq": 2, "moe.router_topk": 1},
    "Qwen2MoeForCausalLM": {"moe.shared_expert_intermediate_size": 16, "sliding_window": 5},
    "Qwen2MoeForCausalLM, without a shared expert": {"add_qkv_bias": True, "moe.layer_freq": 3},
    "DeepseekV3ForCausalLM": {
        "family": "deepseek_v3",
        "num_query_groups": None,
        "multi_latent_attention": {"kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4},
        "moe.router_topk": 2,
        "moe.router_bias_update_rate": 0.05,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FROM_SCRATCH)
def test_experts_that_were_trained_here_are_exported(workspace, kind):
    keys = {f"model.{key}": value for key, value in FROM_SCRATCH[kind].items()}
    valid = {"data.valid": workspace.text_of(4), "model.init_method_std": 0.2, "hooks.export": True}
    (run,) = workspace.fit(EXPERTS, keys, valid, {"train.train_iters": 2}, hooks=[Batches()])
    model = load(run.result.directory / "export")
    assert type(model).__name__ == kind.partition(",")[0]
    assert run.column("val/loss") == pytest.approx([their_loss(model, run.seen, "valid")], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.moe.router_score_function": "sigmoid"}, "mixtral, differs in moe.router_score"),
        (
            {f"model.{key}": value for key, value in FROM_SCRATCH["DeepseekV3ForCausalLM"].items()}
            | {"model.moe.router_num_groups": 4, "model.moe.router_group_topk": 2},
            "deepseek_v3, differs in moe",
        ),
        ({"hooks.export.format": "megatron"}, "cannot be exported for Megatron"),
        (
            {"hooks.export.format": "peft", "hooks.lora": {}},
            "transformers stacks a layer's experts",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_before_training(workspace, settings, message):
    with pytest.raises(Exception, match=message):
        workspace.fit(EXPERTS, {"hooks.export": {}}, settings)


def test_a_pretrained_model_gives_experts_its_sizes_but_no_weights(workspace):
    folder = save_model("llama2", workspace.folder / "model")
    with pytest.raises(InputError, match="has no weights for experts"):
        recipe_for(workspace, folder, EXPERTS)
    assert recipe_for(workspace, folder, EXPERTS, {"model.load_weights": False}).model.moe


def test_only_the_weight_of_the_balancing_loss_may_change(workspace):
    def plan(**changes):
        made = make_plan(workspace.recipe({"model.moe": {"num_experts": 4, **changes}}), (), 1)
        return made.recipe, made.corpus

    stored = read_manifest(workspace.fit(EXPERTS, {"train.train_iters": 1})[0].checkpoint())
    assert not list(_refused_at_resume(*plan(aux_loss_coeff=0.1), stored))
    check_weights_fit(*plan(aux_loss_coeff=0.1), workspace.folder, stored)
    assert list(_refused_at_resume(*plan(router_topk=1), stored))
    with pytest.raises(InputError, match="router_topk"):
        check_weights_fit(*plan(router_topk=1), workspace.folder, stored)
