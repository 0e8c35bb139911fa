"""Freezing and patching from a recipe."""

import pytest
import torch
from support import (
    PP2,
    PP2_DP2,
    PP2_VPP2,
    TINY,
    TP2,
    Probe,
    Weights,
    command,
    fit,
    read_tensors,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook, InputError, Recipe, evaluate_checkpoint
from megatron_bridge.config.references import options_of
from megatron_bridge.hooks import FineTune, LoRA
from megatron_bridge.testing import Interrupt

PARTS = """
import torch

def bottleneck(mlp, width):
    adapter = torch.nn.Sequential(torch.nn.Linear(32, width), torch.nn.Linear(width, 32))
    mlp.register_forward_hook(lambda _, __, out: (out[0] + adapter(out[0]), out[1]))
    return adapter

def layer_norm(old):
    return torch.nn.LayerNorm(32)
"""
PATCHES = """
hooks:
  console: false
  finetune:
    train: ["*.first.*", "*.second.*", "*.final_layernorm.*"]
    patches:
      - {add: "*.[13].mlp.first", build: "parts.py:bottleneck", options: {width: 4}}
      - {add: "*.3.mlp.second", build: "parts.py:bottleneck", options: {width: 4}}
      - {replace: decoder.final_layernorm, build: "parts.py:layer_norm"}
"""


class Memory(Probe):
    """The parameters that have a gradient buffer, a gradient or optimizer state."""

    def on_gradients_ready(self, event):
        self._seen = {slot.shard.name for slot in event.run.engine.optimizer.slots} | {
            name
            for name, parameter in event.run.parameters().items()
            if hasattr(parameter, "main_grad") or parameter.grad is not None
        }


def assert_same_losses(actual, expected):
    for name in ("loss", "grad_norm"):
        assert actual.column(name) == pytest.approx(expected.column(name), rel=1e-4)


@pytest.fixture
def patched(workspace):
    workspace.write("parts.py", PARTS)
    workspace.write("recipe.yaml", TINY.replace("hooks: {console: false}", PATCHES))
    return workspace


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    ("layers", "layout", "settings"),
    [
        ("3", PP2_DP2, {}),
        ("0", PP2_VPP2, {"model.recompute_granularity": "full"}),
        ("3", PP2, {"hooks.mixed_precision.dtype": "fp16", "hooks.ema.decay": 0.5}),
    ],
    ids=["first-stage-idle", "last-stage-idle", "fp16"],
)
def test_a_stage_may_have_nothing_to_train(workspace, layers, layout, settings):
    only = {"hooks.finetune.train": f"decoder.layers.{layers}.*", "data.split": [99, 1]}
    precision = {key: value for key, value in settings.items() if key.startswith("hooks")}
    (expected,) = workspace.fit(only, precision, hooks=[Memory()])
    outcomes = workspace.fit(only, settings, layout=layout, hooks=[Memory()])
    assert_same_losses(outcomes[0], expected)
    assert set().union(*(each.seen for each in outcomes)) == expected.seen
    assert {name.split(".")[2] for name in expected.seen} == {layers}
    metrics = evaluate_checkpoint(outcomes[0].result.directory)
    assert metrics["val/loss"] == pytest.approx(expected.result.metrics["val/loss"], rel=1e-4)


def test_train_wins_over_freeze_and_the_summary_counts_it(workspace, capsys):
    options = {"freeze": ["embedding.*", "*.mlp.*"], "train": "*.3.mlp.linear_fc2.*"}
    settings = {"hooks.finetune": options, "hooks.console": {}}
    (outcome,) = workspace.fit(settings, hooks=[Memory()])
    assert [name for name in outcome.seen if ".mlp." in name or "embedding" in name] == [
        "decoder.layers.3.mlp.linear_fc2.weight"
    ]
    assert "39.2k parameters (14.1k trained, 36%)" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.engine
def test_patches_start_alike_and_resume_in_other_layouts(patched):
    settings, here = {"data.split": [99, 1]}, {"run_dir": patched.folder / "here"}
    whole = patched.fit(settings, hooks=[Weights()])
    begun = patched.fit(settings, here, layout=TP2, hooks=[Weights(), Interrupt(at=2)])
    start = weights_at(0, begun)
    assert same_weights(start, weights_at(0, whole))
    first, second = (start[f"decoder.layers.3.mlp.{n}.0.weight"] for n in ("first", "second"))
    assert not torch.equal(first, second)

    stored = Recipe.load(here["run_dir"] / "recipe.yaml", {"parallel.tp": 1, "parallel.pp": 2})
    assert stored.hooks["finetune"]["patches"][0]["build"].startswith(f"{patched.folder}/parts.py")
    resumed = fit(stored, nproc=2)[0]
    assert_same_losses(resumed, whole[0])
    assert len(read_tensors(resumed.checkpoint(), "optimizer/exp_avg/")) == 3 * 4 + 2

    with pytest.raises(InputError, match="Add the hook"):
        evaluate_checkpoint(here["run_dir"])
    metrics = evaluate_checkpoint(here["run_dir"], {"hooks.finetune": stored.hooks["finetune"]})
    assert metrics["val/loss"] == pytest.approx(resumed.result.metrics["val/loss"], rel=1e-5)


def test_options_survive_as_plain_values(patched):
    hook = FineTune(**patched.recipe().hooks["finetune"])
    options = options_of(hook)
    assert options["patches"][2]["build"] == f"{patched.folder}/parts.py:layer_norm"
    assert FineTune(**options) == hook
    assert options_of(LoRA(rank=4, targets="*.linear_qkv"))["targets"] == ["*.linear_qkv"]


def small(module):
    module.register_forward_hook(lambda *_: 1 / 0)
    return torch.nn.Linear(2, 2)


class Forgiving(FineTune):
    def on_model_built(self, event):
        try:
            super().on_model_built(event)
        except InputError as error:
            self._problems = error.problems


@pytest.mark.slow
def test_all_problems_come_together_and_nothing_has_changed(workspace):
    patches = [
        {"add": "*.mlp.extra", "build": small},
        {"replace": "*.mlp.extra", "build": small},
        {"add": "*.3.mlp.extra", "build": small},
        {"replace": "*.attention", "build": small},
        {"replace": "*.0.mlp", "build": repr},
    ]
    hook = Forgiving(patches=patches, freeze=["*.extra.bias", "embedding"], train="*.lm_head.*")
    outcome = workspace.fit(layout=PP2, hooks=[hook])[0]
    expected = [
        "patches.2: decoder.layers.3.mlp: it has a `extra` already",
        "patches.3: no module matches '*.attention'",
        "patches.4: decoder.layers.0.mlp: `build` must return a module",
        "freeze: no parameter matches 'embedding'",
        "train: no parameter matches '*.lm_head.*'",
    ]
    for problem, start in zip(outcome.hooks[0]._problems, expected, strict=True):
        assert problem.startswith(start)
    assert_same_losses(outcome, workspace.fit()[0])


class FreezesAndWraps(Hook):
    def on_model_built(self, event):
        event.freeze("decoder.final_layernorm.*")
        event.patch("decoder.final_layernorm", torch.nn.Sequential)


def test_a_frozen_weight_stays_frozen_when_a_wrapper_renames_it(workspace):
    (outcome,) = workspace.fit(hooks=[FreezesAndWraps(), Memory()])
    assert not [name for name in outcome.seen if "final_layernorm" in name]


def test_a_bad_recipe_is_refused_without_torch(workspace):
    workspace.write("light.py", "def build(module, width): ...")
    patches = """
hooks:
  lora: {rnak: 4}
  finetune:
    patches:
      - {build: "light.py:build", options: {widht: 1}}
      - {add: adapter, build: "light.py:build", options: {width: 1}}
      - {replace: "*", build: "light.py:biuld"}
"""
    file = workspace.write("recipe.yaml", TINY.replace("hooks: {console: false}", patches))
    finished = command("train", file, python=["-X", "importtime"])
    assert finished.returncode == 2
    assert " torch\n" not in finished.stderr
    for problem in (
        "hooks.lora.rnak: unknown key. Did you mean rank?",
        "hooks.finetune.patches.0: give exactly one of",
        "hooks.finetune.patches.0: `build` is called as build(module, **options)",
        "hooks.finetune.patches.1: `add` takes the modules to join",
        "hooks.finetune.patches.2.build: ",
    ):
        assert problem in finished.stderr
