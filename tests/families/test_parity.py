"""Each family has transformers' loss and gradients in every layout, and gives its files back."""

import dataclasses
import functools

import pytest
import torch
from family_models import (
    FAMILIES,
    TOLERANCE,
    WITH_EXPERTS,
    gaps_to_transformers,
    one_step,
    packed,
)
from pretrained_models import load, save_model, tensors_in
from support import fit, in_one_launch, same_weights

from megatron_bridge import Hook
from megatron_bridge.config.sections.attention import RopeScaling
from megatron_bridge.families import catalog

pytestmark = pytest.mark.slow

EXPORTED = {"hooks.export.dtype": "fp32"}
LAYOUTS = {
    "one rank": (1, EXPORTED),
    "packed": (1, {}),
    "tp2": (2, {"parallel.tp": 2}),
    "pp2": (2, {"parallel.pp": 2}),
    "cp2, packed": (2, {"parallel.cp": 2}),
    "cp2": (2, {"parallel.cp": 2}),
    "ep2": (2, {"parallel.ep": 2} | EXPORTED),
}
CASES = [
    (name, layout)
    for name in FAMILIES
    for layout in LAYOUTS
    if layout != "ep2" or name in WITH_EXPERTS
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: save_model(FAMILIES[name], root / name) for name in FAMILIES}


@pytest.fixture(scope="module")
def runs(shared_workspace, folders):
    """The recipe and every rank's outcome."""

    def job(name, layout):
        settings = LAYOUTS[layout][1] | (packed(shared_workspace) if "packed" in layout else {})
        if layout == "tp2" and name in (*WITH_EXPERTS, "gemma2", "olmo2"):
            settings |= {"parallel.sequence_parallel": True}
        return one_step(shared_workspace, folders[name], settings)

    @functools.cache
    def launch(layout):
        jobs = {case: job(*case) for case in CASES if case[1] == layout}
        ranks = in_one_launch(jobs, LAYOUTS[layout][0])
        return {case: (jobs[case][0], [rank[case] for rank in ranks]) for case in jobs}

    return lambda name, layout: launch(layout)[name, layout]


@pytest.mark.quick
def test_every_causal_family_is_compared():
    assert {*FAMILIES} >= {name for name, each in catalog.BUILT_IN.items() if not each.is_encoder}


@pytest.mark.parametrize(
    ("name", "layout"),
    [pytest.param(*c, marks=pytest.mark.engine) if c[1] in ("tp2", "ep2") else c for c in CASES],
)
def test_the_loss_and_each_gradient_are_transformers(runs, folders, name, layout):
    gaps = gaps_to_transformers(folders[name], *runs(name, layout))
    print(f"gaps: loss {gaps['loss']:.1e}, largest {max(gaps.values()):.1e}")
    assert {key: gap for key, gap in gaps.items() if not gap < TOLERANCE} == {}


@pytest.mark.parametrize(("name", "layout"), [c for c in CASES if c[1] in ("one rank", "ep2")])
def test_import_then_export_gives_the_same_tensors_and_model(runs, folders, name, layout):
    out = runs(name, layout)[0].run_dir / "export"
    assert same_weights(tensors_in(out), tensors_in(folders[name]))
    if layout == "one rank":
        exported, original, tokens = load(out), load(folders[name]), torch.arange(48)[None]
        assert type(exported) is type(original)
        assert torch.equal(exported(tokens).logits, original(tokens).logits)


def scaling(**changes):
    return lambda model: {"rope_scaling": RopeScaling(**model.rope_scaling.model_dump() | changes)}


def inside(section, **changes):
    return lambda model: {section: getattr(model, section).model_copy(update=changes)}


# Traits that have weights of their own cannot be switched off: their tensors would be refused.
SWITCHED_OFF = {
    "window": ("mistral", {"sliding_window": None}),
    "window's last token": ("mistral", {"sliding_window": 4}),
    "layers without a window": ("qwen2", {"window_attn_skip_freq": None}),
    "yarn": ("llama", {"rope_scaling": None}),
    "yarn's attention factor": ("llama", scaling(attention_factor=1)),
    "yarn's exact range": ("qwen3", scaling(truncate=True)),
    "layers without RoPE": ("smollm3", {"no_rope_freq": None}),
    "attention scale": ("gemma2", {"softmax_scale": None}),
    "soft-capped attention": ("gemma2", {"attn_logit_softcapping": None}),
    "soft-capped logits": ("gemma2", {"final_logit_softcapping": None}),
    "scaled embeddings": ("gemma3", {"scale_embeddings": False}),
    "zero-centred norms": ("gemma3", {"zero_centered_gamma": False}),
    "GeGLU": ("gemma3", {"activation": "silu"}),
    "the windows' RoPE": ("gemma3", {"window_rotary_base": None}),
    "normalised weights": ("mixtral", inside("moe", router_pre_softmax=True)),
    "plain weights": ("olmoe", inside("moe", router_pre_softmax=False)),
    "sigmoid scores": ("deepseek_v3", inside("moe", router_score_function="softmax")),
    "groups": ("deepseek_v3", inside("moe", router_group_topk=4)),
    "scaled experts": ("deepseek_v3", inside("moe", router_topk_scaling_factor=1.0)),
    "sharpened scale": ("deepseek_v3", {"softmax_scale": 14**-0.5}),
    "interleaved RoPE": ("deepseek_v3", inside("multi_latent_attention", rotary_interleaved=False)),
}
# These keep their tensors, and the built model goes without them.
LEFT_OUT = {
    "routing biases": ("deepseek_v3", "router", "expert_bias"),
    "shared expert's gate": ("qwen2_moe", "shared_experts", "gate_weight"),
    "attention's bias": ("llama", "linear_proj", "bias"),
    "MLP's bias": ("smollm3", "linear_fc2", "bias"),
    "norms after the branches": ("olmo2", "post_mlp_layernorm", "forward"),
    "QK-norm across heads": ("olmoe", "q_layernorm", "forward"),
    "QK-norm": ("qwen3_moe", "k_layernorm", "forward"),
    "latent norm": ("deepseek_v3", "kv_layernorm", "forward"),
}


def assert_the_comparison_fails(folder, recipe, hooks):
    (outcomes,) = in_one_launch({"": (recipe, hooks)}, 1)
    assert max(gaps_to_transformers(folder, recipe, [outcomes[""]]).values()) > 10 * TOLERANCE


@pytest.mark.parametrize("trait", SWITCHED_OFF)
def test_without_any_one_trait_the_comparison_fails(shared_workspace, folders, monkeypatch, trait):
    name, change = SWITCHED_OFF[trait]
    recipe, hooks = one_step(shared_workspace, folders[name])
    change = change(recipe.model) if callable(change) else change
    if change.keys() <= type(recipe.model).model_fields.keys():
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update=change)})
    else:
        family = dataclasses.replace(catalog.BUILT_IN[name], **change)
        monkeypatch.setitem(catalog.BUILT_IN, name, family)
    assert_the_comparison_fails(folders[name], recipe, hooks)


@pytest.mark.parametrize("trait", LEFT_OUT)
def test_without_any_one_tensor_the_comparison_fails(shared_workspace, folders, trait):
    name, module_name, attribute = LEFT_OUT[trait]

    class LeavesOut(Hook):
        def on_train_start(self, event):
            for path, module in event.run.engine.model.modules():
                if path.endswith(f".{module_name}") and attribute == "forward":
                    module.forward = lambda values, weight=module.weight: values + 0 * weight
                elif path.endswith(f".{module_name}"):
                    getattr(module, attribute).detach().zero_()

    recipe, hooks = one_step(shared_workspace, folders[name])
    assert_the_comparison_fails(folders[name], recipe, [LeavesOut(), *hooks])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_on_cuda_the_loss_is_transformers(shared_workspace, folders, name, dtype, tolerance):
    for data in {}, packed(shared_workspace):
        on_cuda = {"device": "cuda", "hooks.mixed_precision.dtype": dtype}
        recipe, hooks = one_step(shared_workspace, folders[name], on_cuda, data)
        assert gaps_to_transformers(folders[name], recipe, fit(recipe, hooks))["loss"] < tolerance
