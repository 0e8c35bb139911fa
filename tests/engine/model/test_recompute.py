"""Selective recomputation keeps less, and changes no value."""

import gc

import pytest
import torch
from support import ONE_RANK, Probe, assert_same_metrics, needs_compiler

from megatron_bridge import RecipeError
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

MODELS = {
    "gpt": {"model.family": "gpt", "model.num_query_groups": None, "model.dropout": 0.1},
    "moe": {"model.moe": {"num_experts": 4, "layer_freq": 2}},
}


def selective(*modules):
    return {"model.recompute_granularity": "selective", "model.recompute_modules": list(modules)}


class CountsKept(Probe):
    """Of each kind of module's outputs, how many still have memory when the forward pass ends."""

    def on_train_start(self, event):
        self._storages = {"layernorm": [], "linear_fc1": []}
        for name, module in event.run.engine.model.modules():
            for kind, storages in self._storages.items():
                if name.endswith(kind) and ".layers." in name and ".experts." not in name:
                    module.register_forward_hook(
                        lambda _, __, output, storages=storages: storages.append(reference(output))
                    )

    def on_forward_end(self, event):
        if not self._seen:
            gc.collect()
            self._seen = {
                k: sum(not each.expired() for each in v) for k, v in self._storages.items()
            }

    def on_train_end(self, event):
        del self._storages


def reference(output):
    tensor = output[0] if isinstance(output, tuple) else output
    return torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())


def test_what_is_recomputed_is_not_kept(workspace):
    llama_in_bf16 = {"hooks.mixed_precision": {"dtype": "bf16"}, "train.train_iters": 2}
    choices = {}, selective("layernorm"), selective("mlp")
    plain, norms, mlps = (
        workspace.fit(llama_in_bf16, each, hooks=[CountsKept()])[0] for each in choices
    )
    assert plain.seen == {"layernorm": 8, "linear_fc1": 4}
    assert norms.seen == {"layernorm": 0, "linear_fc1": 4}
    assert mlps.seen == {"layernorm": 8, "linear_fc1": 0}
    assert plain.history == norms.history == mlps.history


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt", ONE_RANK),
        ("moe", (2, {"parallel.tp": 2, "parallel.sequence_parallel": True})),
        ("moe", (2, {"parallel.ep": 2, "parallel.shard": "parameters"})),
    ],
    ids=["dropout", "tp2", "ep2 and zero3"],
)
def test_the_run_is_the_same(workspace, model, layout):
    everything = selective("core_attn", "mlp", "layernorm")
    outcome, *_ = workspace.fit(MODELS[model], everything, layout=layout)
    assert_same_metrics(outcome, *workspace.fit(MODELS[model]))


@pytest.mark.slow
@needs_compiler
def test_compiled_layers_can_recompute(workspace):
    (outcome,) = workspace.fit(selective("mlp", "layernorm"), {"compile": True})
    assert_same_metrics(outcome, *workspace.fit())


def test_a_frozen_start_still_trains_a_recomputed_mlp_and_a_resume_may_switch(workspace):
    only_mlps = {"hooks.finetune": {"freeze": ["embedding.*", "*layernorm*", "*attention*"]}}
    (stopped,) = workspace.fit(only_mlps, selective("mlp"), hooks=[Interrupt(at=2)])
    (resumed,) = workspace.fit(only_mlps, {"run_dir": stopped.result.directory})
    assert resumed.history == workspace.fit(only_mlps)[0].history


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.recompute_modules": ["mlp"]}, "needs recompute_granularity=selective"),
        (selective(), "recompute_modules is empty"),
        (selective("norm"), "'core_attn', 'mlp' or 'layernorm'"),
    ],
)
def test_what_would_have_no_effect_is_refused(workspace, changes, message):
    with pytest.raises(RecipeError, match=message):
        workspace.recipe(changes)
