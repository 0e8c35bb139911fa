"""What `verify` does without starting ranks: shrinking recipes, and comparing traces."""

import numpy as np
import pytest

from megatron_bridge import Interval, Recipe, hooks
from megatron_bridge.config.loading import bundled_recipes
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.planning.plan import check_apart_from_data
from megatron_bridge.testing.verification.comparing import TraceComparer
from megatron_bridge.testing.verification.shrinking import omitted_hooks, shrink, shrink_hook
from megatron_bridge.testing.verification.trace import Snapshot, StepTrace, Trace
from megatron_bridge.testing.verification.trials import trials_of


@pytest.mark.parametrize("name", bundled_recipes())
def test_each_bundled_recipe_shrinks_to_one_that_fits_every_trial(name, workspace):
    text = {"data.train": workspace.folder / "train.txt"} if "llama" in name else {}
    text |= {"data.tokenizer": "bytes"} if "llama3" in name else {}
    missing = {"data.train": "absent.txt"} if name == "shakespeare-gpt" else {}
    recipe = Recipe.load(name, text | missing)
    small, notes = shrink(recipe, workspace.folder, steps=10, keep=())
    assert bool(notes) == (bool(missing) or "esm2" in name)
    assert (small.model.family, small.hooks) == (recipe.model.family, recipe.hooks)
    assert sum(map(np.prod, parameter_shapes(small.model, 1).values())) < 50_000
    for trial in trials_of(recipe, small):
        assert trial.layout.nproc <= 4
        check_apart_from_data(trial.layout.applied_to(small, trial.is_plain), trial.layout.nproc)


def test_stand_ins_keep_the_names_and_weights_of_sources(workspace):
    blend = [
        {"path": "/absent/web/*.jsonl", "weight": {0: 1, 8: 3}},
        {"path": "hf:a/code", "weight": 2},
    ]
    data = {"train": blend, "split": [9990, 9, 1], "prompt_field": "q", "completion_field": "a"}
    small, (note,) = shrink(workspace.recipe({"data": data}), workspace.folder, steps=6, keep=())
    assert [(s.name, s.weight) for s in small.data.train] == [("web", {0: 1, 8: 3}), ("code", 2)]
    assert small.data.split == (9, 1)
    assert "/absent/web" in note


def test_what_is_kept_stays_and_an_odd_depth_still_fills_a_pipeline(workspace):
    recipe = workspace.recipe({"model.num_layers": 30, "model.hidden_size": 576})
    keep = ("model.hidden_size", "model.num_layers")
    small, _ = shrink(recipe, workspace.folder, steps=6, keep=keep)
    assert (small.model.hidden_size, small.model.ffn_hidden_size) == (576, 64)
    pipeline = next(each for each in trials_of(recipe, small) if "pipeline" in each.name)
    assert pipeline.layout.applied_to(small, True).parallel.layers_per_chunk == (8, 8, 7, 7)


def test_hooks_are_fitted_to_a_few_steps_on_a_cpu():
    ema = hooks.EMA(every="30 min", start="1B tokens")
    shrink_hook("ema", ema, keep=["hooks.ema.start"], in_fp32=True)
    assert (ema.every, ema.start) == (Interval(3), Interval(10**9, "tokens"))
    plain, own = (hooks.MixedPrecision(fp8="hybrid", fp8_layers=(2,)) for _ in range(2))
    shrink_hook("mixed_precision", plain, keep=["hooks"], in_fp32=True)
    shrink_hook("mixed_precision", own, keep=(), in_fp32=False)
    assert (plain.dtype, plain.fp8, plain.fp8_layers) == ("fp32", None, None)
    assert (own.dtype, own.fp8, own.backend) == ("bf16", "hybrid", "emulated")

    class OwnTiming(hooks.Timing):
        pass

    class OwnTracker(hooks.TensorBoard):
        pass

    given = {"a": hooks.Timing(), "b": OwnTiming(), "c": OwnTracker(), "d": OwnTracker()}
    given["e"] = hooks.QuantizationStatistics()
    assert omitted_hooks(given, keep=["hooks.d"]) == ["a", "c"]
    assert omitted_hooks(given, keep=(), in_fp32=True) == ["a", "c", "d", "e"]


def trace(loss=2.0, norm=1.0, weight=0.02, average=0.02, count=3, metric=0.5, row=7):
    step = StepTrace(1, (0,), {"tokens": [(0, row)]}, loss, {"w": norm}, metrics={"m": metric})
    step.tensors = {(None, "w"): np.full(4, weight), ("ema", "w"): np.full(4, average)}
    step.hooks = [Snapshot(saved={("guard", "state_dict()['count']"): count})]
    return Trace([step])


@pytest.mark.parametrize(
    ("rounding", "fault", "place", "hook"),
    [
        ({}, {"row": 8, "loss": 3.0}, "data", None),
        ({"loss": 2.0001}, {"loss": 2.001, "norm": 2.0}, "loss", None),
        ({"norm": 1.0001}, {"norm": 1.01, "weight": 1.0}, "gradients", None),
        ({"weight": 0.020001}, {"weight": 0.0201, "average": 1.0}, "weights", None),
        ({"weight": 0.020001}, {"weight": float("nan")}, "weights", None),
        ({"average": 0.020001}, {"average": 0.021}, "state", "ema"),
        ({}, {"count": 4, "metric": 1.0}, "state", "guard"),
        ({"metric": 0.50001}, {"metric": 0.51}, "metrics", None),
    ],
)
def test_the_earliest_place_is_reported_and_rounding_only_when_exact(rounding, fault, place, hook):
    first = TraceComparer(ignore=()).first
    found = first(trace(), trace(**fault), exact=False)
    assert (found.place, found.hook, found.step) == (place, hook, 1)
    assert first(trace(), trace(**rounding), exact=False) is None
    assert bool(first(trace(), trace(**rounding), exact=True)) == bool(rounding)


def test_ignored_values_and_those_that_vary_by_themselves_are_passed_over():
    odd = trace(count=4, metric=1.0)
    assert TraceComparer(ignore=("guard.c*", "m")).first(trace(), odd, exact=True) is None
    comparer = TraceComparer(ignore=())
    comparer.learn_nondeterministic(trace(), odd)
    assert comparer.nondeterministic == {"guard.count", "m"}
    assert comparer.first(trace(), odd, exact=True) is None
    assert comparer.first(trace(), trace(loss=2.1), exact=True).place == "loss"
