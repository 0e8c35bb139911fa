"""`model.layers`: users' classes give one run in every layout, or are refused in it."""

import functools

import pytest
import torch
from family_models import FAMILIES, TOLERANCE, gaps_to_transformers, one_step, packed
from pretrained_models import recipe_for, save_model
from support import Probe, assert_same_metrics, fit, in_one_launch, on_ranks, read_tensors

from megatron_bridge import (
    Hook,
    InputError,
    RecipeError,
    Trainer,
    evaluate_checkpoint,
    export_checkpoint,
)
from megatron_bridge.planning.model_setup import parameter_count
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow


def layers(**classes):
    return {f"model.layers.{kind}": f"layer_classes:{name}" for kind, name in classes.items()}


LAYOUTS = {
    "tp2": {"parallel.tp": 2},
    "tp2 sp": {"parallel.tp": 2, "parallel.sequence_parallel": True},
    "pp2": {"parallel.pp": 2},
    "cp2": {"parallel.cp": 2},
    "zero3": {"parallel.shard": "parameters"},
}
LIKE_OURS = {
    "core": layers(mlp="SwiGLU", norm="RootMeanSquare", core_attention="Softmax"),
    "attention": layers(attention="GroupedQueries"),
}
TRAINED = {"model.num_layers": 2, "train.train_iters": 3, "train.global_batch_size": 4}
SAVED_IN_BF16 = {"hooks.checkpoint": True, "hooks.mixed_precision.dtype": "bf16"}
WITH_OWN_WEIGHTS = {
    "split": layers(mlp="GatedOutput", norm="DynamicTanh", core_attention="Temperatures")
    | {"model.qk_layernorm": True, "model.recompute_granularity": "full"},
    "qk norm": layers(attention="NormedQueries") | {"model.qk_layernorm": True},
    "unsplit": layers(mlp="Unsplit"),
    "lora": layers(mlp="GatedOutput") | {"hooks.lora.rank": 2},
    "unsplit lora": layers(mlp="RandomFeatures") | {"hooks.lora.rank": 2},
}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save_model(FAMILIES["mistral"], tmp_path_factory.mktemp("mistral"))


@pytest.fixture(scope="module")
def runs(shared_workspace, mistral):
    """By parts and layout: the recipe, and every rank's outcome."""
    documents = packed(shared_workspace)

    def jobs_in(layouts):
        jobs = {}
        for layout, parallel in layouts.items():
            for name, parts in LIKE_OURS.items():
                jobs[name, layout] = one_step(shared_workspace, mistral, parts, parallel, documents)
            for name, parts in WITH_OWN_WEIGHTS.items():
                if name in ("split", "unsplit") or "tp2" in layout or not parallel:
                    recipe = shared_workspace.recipe(TRAINED, parts, parallel, documents)
                    jobs[name, layout] = recipe, []
        return jobs

    found = {}
    for nproc, jobs in (1, jobs_in({"one rank": {}})), (2, jobs_in(LAYOUTS)):
        ranks = in_one_launch(jobs, nproc)
        found |= {case: (jobs[case][0], [rank[case] for rank in ranks]) for case in jobs}
    return found


@pytest.mark.parametrize("layout", ["one rank", *LAYOUTS])
@pytest.mark.parametrize("parts", LIKE_OURS)
def test_classes_that_equal_ours_give_transformers_gradients(runs, mistral, parts, layout):
    assert max(gaps_to_transformers(mistral, *runs[parts, layout]).values()) < TOLERANCE


@pytest.mark.engine
@pytest.mark.parametrize("parts", WITH_OWN_WEIGHTS)
def test_every_layout_starts_from_the_same_weights_and_trains_alike(runs, parts):
    (expected,) = runs[parts, "one rank"][1]
    weights = read_tensors(expected.checkpoint(), "weights/")
    layouts = [layout for name, layout in runs if name == parts and layout != "one rank"]
    assert len(layouts) >= 2
    for layout in layouts:
        outcome = runs[parts, layout][1][0]
        assert_same_metrics(outcome, expected)
        got = read_tensors(outcome.checkpoint(), "weights/")
        torch.testing.assert_close(got, weights, atol=2e-4, rtol=0, msg=lambda m, at=layout: at + m)


def test_own_weights_keep_their_constructors_values_and_are_counted(workspace):
    settings = TRAINED | WITH_OWN_WEIGHTS["split"] | {"optimizer.lr": 0, "train.train_iters": 1}
    (outcome,) = fit(recipe := workspace.recipe(settings))
    weights = read_tensors(outcome.checkpoint(), "weights/")
    first, second = (f"decoder.layers.{layer}.mlp" for layer in (0, 1))
    assert weights[f"{first}.sharpness"] == 1.5
    assert not weights[f"{first}.gate.weight"].equal(weights[f"{second}.gate.weight"])
    assert weights[f"{first}.up.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert weights[f"{first}.down.weight"].std() == pytest.approx(0.01, rel=0.1)
    assert parameter_count(recipe.model, 257) == sum(each.numel() for each in weights.values())


def test_a_run_resumes_on_other_ranks_and_its_classes_need_trust(shared_workspace, runs):
    settings = TRAINED | WITH_OWN_WEIGHTS["split"] | packed(shared_workspace)
    fit(recipe := shared_workspace.recipe(settings), [Interrupt(at=1)])
    here = settings | {"run_dir": recipe.run_dir}
    resumed = fit(shared_workspace.recipe(here, LAYOUTS["zero3"]), nproc=2)[0]
    assert_same_metrics(resumed, runs["split", "one rank"][1][0])
    with pytest.raises(RecipeError, match=r"model\.layers: .*DynamicTanh.* -> .*RootMeanSquare"):
        fit(shared_workspace.recipe(here, layers(norm="RootMeanSquare")))
    valid = [f"data.valid={shared_workspace.folder / 'documents.jsonl'}"]
    with pytest.raises(InputError, match=r"layer_classes:GatedOutput.*--trust-code"):
        evaluate_checkpoint(recipe.run_dir, valid)
    assert evaluate_checkpoint(recipe.run_dir, valid, trust_code=True)["val/loss"] < 6
    with pytest.raises(InputError, match=r"without the class in model\.layers"):
        export_checkpoint(recipe.run_dir, shared_workspace.folder / "out")


def test_a_pretrained_model_gains_new_weights_and_loses_none(workspace, mistral):
    (outcome,) = fit(recipe_for(workspace, mistral, layers(core_attention="Temperatures")))
    assert any("temperatures" in name for name in read_tensors(outcome.checkpoint()))
    with pytest.raises(InputError, match=r"holds .*linear_fc1\.weight.* a weight of that name"):
        fit(recipe_for(workspace, mistral, layers(mlp="Unsplit")))


class Replacement(torch.nn.Module):
    def forward(self, query, key, value, *rest, **options):
        return query.flatten(2)


class Patches(Hook):
    name: str

    def on_model_built(self, event):
        event.patch(self.name, lambda module: Replacement())


def refusals(jobs, placement):
    said = []
    for recipe, hooks in jobs:
        try:
            Trainer(recipe, hooks, placement=placement).fit()
            said.append(None)
        except Exception as error:
            said.append(str(error))
    return said


def test_a_part_is_refused_only_in_a_layout_that_it_cannot_serve(workspace):
    cases = [
        (layers(mlp="MixesTokens"), "cp2", "MixesTokens cannot run with parallel.cp=2"),
        (layers(mlp="MixesTokens"), "tp2 sp", None),
        # The save compares the replicas, which different dropout masks would drive apart.
        (layers(mlp="DropsOut") | SAVED_IN_BF16, "tp2 sp", None),
        (layers(norm="BatchStatistics"), "cp2", "BatchStatistics cannot run with parallel.cp=2"),
        (
            layers(mlp="MixesFeaturesLater"),
            "tp2",
            "MixesFeaturesLater cannot run with parallel.tp=2",
        ),
        (layers(mlp="MixesFeatures"), "cp2", None),
        (layers(mlp="Scalar"), "zero3", "cannot shard decoder.layers.0.mlp.gain"),
        (layers(core_attention="MixesHeads"), "tp2", "It must treat each head alone"),
        (Patches(name="*.self_attention"), "cp2", "Put your class in model.layers"),
        (Patches(name="*.core_attention"), "cp2", "Put your class in model.layers"),
    ]
    quick = TRAINED | {"train.train_iters": 1, "hooks.checkpoint": False}
    jobs = [
        (workspace.recipe(quick, LAYOUTS[layout]), [what])
        if isinstance(what, Hook)
        else (workspace.recipe(quick, what, LAYOUTS[layout]), [])
        for what, layout, _ in cases
    ]
    for said in on_ranks(functools.partial(refusals, jobs), 2):
        for message, (_, _, expected) in zip(said, cases, strict=True):
            assert message is None if expected is None else expected in message


class Watches(Probe):
    modules = "*.mlp.up"

    def on_module_output(self, event):
        self._seen.append(event.output.shape)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.layers.mlp": "SwiGLU"}, r"model\.layers\.mlp: expected file\.py:Class"),
        (layers(mlp="SwiGlu"), "has no SwiGlu. Did you mean SwiGLU"),
        ({"model.layers.mlp": {"type": "layer_classes:SwiGLU", "depth": 2}}, "argument 'depth'"),
        (layers(attention="SwiGLU"), r"needs `def forward\(self, hidden, rotate\)`"),
        (layers(norm="SwiGLU"), "only an mlp or an attention has split layers"),
        (
            layers(mlp="Narrows"),
            r"must return a tensor of the shape \(2, 16, 32\), not \(2, 16, 3\)",
        ),
        (layers(mlp="MixesTokens") | {"data.packing": True}, "cannot run with data.packing"),
        (
            layers(core_attention="IgnoresWindows") | {"model.sliding_window": 4},
            "IgnoresWindows would ignore model.sliding_window",
        ),
        (layers(attention="GroupedQueries") | {"model.qk_layernorm": True}, "ignore model.qk_lay"),
        (layers(attention="GroupedQueries", core_attention="Softmax"), "includes the core"),
        (layers(mlp="SwiGLU") | {"model.moe.num_experts": 2}, "every layer has experts"),
        (
            layers(mlp="SwiGLU")
            | {"hooks.mixed_precision": {"fp8": "hybrid", "backend": "emulated"}},
            "do not reach the class",
        ),
        (layers(mlp="GatedOutput") | {"hooks.watch.type": f"{__file__}:Watches"}, "inside a class"),
    ],
)
def test_mistakes_say_what_to_change(workspace, settings, message):
    with pytest.raises(Exception, match=message) as raised:
        fit(workspace.recipe(settings))
    assert isinstance(raised.value, InputError) or isinstance(raised.value.__cause__, InputError)
