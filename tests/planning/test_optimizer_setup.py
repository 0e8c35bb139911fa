"""What a recipe's `optimizer` and `scheduler` come to, and what is refused before a run."""

import math
import re

import pytest
import torch
from optimizer_classes import Untidy
from support import command, read_tensors

from megatron_bridge import InputError, Recipe, Trainer
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.engine.optim.updaters.probe import state_bytes
from megatron_bridge.planning.memory import MemoryEstimate
from megatron_bridge.planning.optimizer_setup import plan_optimizers, try_optimizers, with_optimizer
from megatron_bridge.planning.plan import make_plan
from megatron_bridge.testing import Interrupt

SGD, OURS = "torch.optim:SGD", "optimizer_classes:"


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"name": "moun"}, "optimizer.name: no optimizer is called 'moun'. Did you mean muon?"),
        ({"name": "torch.optim:Sgd"}, "optimizer.name: torch.optim has no Sgd. Did you mean SGD?"),
        ({"name": "torch.nn:Linear"}, "Linear is not a subclass of torch.optim.Optimizer."),
        ({"name": "torch.optim:LBFGS"}, "LBFGS.step needs a closure"),
        ({"name": "torch.optim:SparseAdam"}, "torch.optim:SparseAdam fails on a list of dense"),
        (
            {"name": "torch.optim:Muon"},
            "with 1 axis .* give such parameters a group with name: adamw",
        ),
        ({"name": SGD, "options": {"momentun": 1}}, "options.momentun: .* Did you mean momentum?"),
        ({"name": SGD, "options": {"momentum": -1}}, "Invalid momentum value: -1"),
        ({"name": SGD, "options": {"momentum": "high"}}, "SGD fails .* 'str' .* its options.$"),
        ({"name": "muon", "options": {"ns_dtype": "fp8"}}, "ns_dtype must be bf16 or fp32"),
        ({"options": {"momentum": 0.9}}, "options.momentum: adamw has no such option"),
        ({"options": {"fused": False}}, "options.fused: adamw is always fused"),
        *(
            ({"options": {key: value}}, f"{key} has a key of its own. Set optimizer.{key}")
            for key, value in {"lr": 1, "betas": [0, 0], "eps": 1, "weight_decay": 0}.items()
        ),
        ({"name": "muon", "elementwise": True}, "optimizer.elementwise: muon gives|fails on"),
        ({"name": "torch.optim:Adafactor", "elementwise": True}, "another result on a flat shard"),
        ({"name": OURS + "KeepsAnObject"}, r"\['projector'\] is a object, which cannot be saved"),
        ({"groups": [{"match": "*norm*", "name": "muon"}]}, "groups.0: muon takes only hidden"),
        (
            {"name": "muon", "groups": [{"match": "embedding.*", "name": "muon"}]},
            "groups.0: muon takes only hidden",
        ),
        ({"groups": [{"match": "*", "name": SGD, "options": {"x": 1}}]}, "groups.0.options.x: "),
        ({"name": "python:Mine"}, "was given in Python"),
    ],
)
def test_a_bad_optimizer_is_refused_with_the_plan(shared_workspace, optimizer, message):
    with pytest.raises(InputError, match=message):
        make_plan(shared_workspace.recipe({"optimizer": optimizer}), (), 1)


def test_every_dense_optimizer_of_torch_passes_its_probe_as_listed(shared_workspace):
    kinds = {kind.__name__ for kind in torch.optim.Optimizer.__subclasses__()} & {*dir(torch.optim)}
    flat = set()
    for name in (kinds | {"AdamW"}) - {"LBFGS", "SparseAdam", "Muon"}:
        recipe = shared_workspace.recipe({"optimizer": {"name": f"torch.optim:{name}"}})
        plan = plan_optimizers(recipe)
        assert bool(try_optimizers(plan, recipe, {}, 2)) == (name == "Rprop"), name
        flat |= {name} if plan.default.is_elementwise else set()
    assert {"SGD", "Adam", "AdamW", "Adagrad", "RMSprop"} <= flat
    assert "Adafactor" not in flat


def test_which_arguments_reach_a_class_also_through_a_stored_recipe(shared_workspace):
    def arguments(optimizer):
        recipe = shared_workspace.recipe({"optimizer": optimizer | {"lr": 0.5}})
        plans = [plan_optimizers(each) for each in (recipe, Recipe.from_dict(recipe.to_dict()))]
        first, second = ([dict(c.arguments) for c in (p.default, *p.of_groups)] for p in plans)
        assert first == second
        return [
            {k: v for k, v in each.items() if k not in ("lr", "weight_decay")} for each in first
        ]

    adam = {"name": "torch.optim:Adam"}
    assert arguments(adam) == arguments(adam | {"betas": None}) == [{}]
    assert arguments(adam | {"betas": [0.9, 0.95]}) == [{"betas": (0.9, 0.95)}]
    assert arguments({"name": SGD, "eps": 0.1}) == [{}]
    assert arguments({"name": "torch.optim:Adafactor", "options": {"eps": [1, 2]}}) == [
        {"eps": [1, 2]}
    ]
    quoted = {"momentum": "0.9", "nesterov": "false"}
    assert arguments({"name": SGD, "options": quoted}) == [{"momentum": 0.9, "nesterov": False}]
    groups = [{"match": "a", "options": {"nesterov": True}}, {"match": "b", "name": SGD}]
    assert arguments({"name": SGD, "options": {"momentum": 0.5}, "groups": groups}) == [
        {"momentum": 0.5},
        {"momentum": 0.5, "nesterov": True},
        {},
    ]


def test_muon_takes_the_hidden_matrices(shared_workspace):
    changes = {"model": {"tie_embeddings": False, "moe": {"num_experts": 2}}}
    groups = [{"match": "*.router.*", "name": "adamw"}, {"match": "*.1.*", "lr_mult": 2}]
    recipe = shared_workspace.recipe(changes, {"optimizer": {"name": "muon", "groups": groups}})
    for name, each in (
        plan_optimizers(recipe).settings(parameter_shapes(recipe.model, 9), 9).items()
    ):
        assert each.choice.label == ("muon" if ".linear_" in name else "adamw"), name


@pytest.mark.parametrize(
    ("optimizer", "ranks", "warning"),
    [
        ({"name": OURS + "GlobalNorm"}, 2, "GlobalNorm couples its parameters"),
        ({"name": OURS + "GlobalNorm"}, 1, ""),
        ({"name": OURS + "HidesMomentum"}, 1, "so a resume will not be exact"),
        ({"name": SGD, "betas": [0.5, 0.5]}, 1, "optimizer.betas: no optimizer of this run takes"),
        ({"name": "muon", "betas": [0.5, 0.5]}, 2, ""),
        ({"name": OURS + "StartsLate"}, 2, ""),
        ({"name": OURS + "SlowlyCoupled"}, 2, "SlowlyCoupled couples its parameters"),
        ({"name": "torch.optim:Rprop"}, 1, "takes no weight_decay|follows no schedule"),
        (
            {"name": OURS + "KeepsItsRates", "options": {"momentun": 0.9, "cautious": True}},
            1,
            "Did you mean momentum?|follows no schedule|decays all parameters alike",
        ),
        *(({"name": OURS + n}, 2, "") for n in ("Shampoo", "Untidy", "Langevin", "Averaging")),
    ],
)
def test_what_cannot_be_honoured_is_said(shared_workspace, optimizer, ranks, warning):
    recipe = shared_workspace.recipe({"optimizer": optimizer})
    notes = try_optimizers(plan_optimizers(recipe), recipe, {}, ranks)
    for expected, note in zip(filter(None, warning.split("|")), notes, strict=True):
        assert expected in note


def test_trying_a_class_leaves_its_compiled_functions_alone(shared_workspace):
    graphs = []
    halve = torch.compile(lambda x: x / 2, backend=lambda graph, _: graphs.append(graph) or graph)

    class Compiling(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= halve(weight.grad)

    recipe = with_optimizer(shared_workspace.recipe(), Compiling)
    plan = plan_optimizers(recipe, Compiling)
    try_optimizers(plan, recipe, {}, 1)
    assert (state_bytes(plan.default, (4, 4)), graphs) == (0, [])
    halve(torch.ones(3))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "name", ["muon", SGD, "torch.optim:Adafactor", OURS + "Shampoo", OURS + "SavesOnHost"]
)
def test_the_estimate_is_the_state_that_a_run_saves(workspace, name):
    settings = {"optimizer.name": name, "train.train_iters": 1, "model.num_layers": 1}
    recipe = workspace.recipe(settings)
    estimate = MemoryEstimate(recipe, 257, 1, False, 0, plan_optimizers(recipe)).of_stage(0).moments
    tensors = read_tensors(workspace.fit(settings)[0].checkpoint(), "optimizer")
    stored = sum(each.nbytes for each in tensors.values() if each.dtype != torch.uint8)
    assert estimate == pytest.approx(stored, rel=0.01)


def test_a_resume_refuses_only_another_class(workspace, notices):
    here = {"run_dir": workspace.folder / "run", "model.num_layers": 1}
    muon = {"name": "muon", "groups": [{"match": "*.linear_proj.*", "name": SGD}]}
    (first,) = workspace.fit(here, {"optimizer": muon}, hooks=[Interrupt(at=2)])
    for optimizer, change in [
        ({"name": "muon"}, "linear_proj.weight: torch.optim:SGD -> muon"),
        ({}, "and 2 more: muon -> adamw"),
    ]:
        with pytest.raises(InputError, match=f"(?s){change}.*init_from can start a new run"):
            make_plan(workspace.recipe(here, {"optimizer": optimizer}), (), 1)
    groups = [*muon["groups"], {"match": "*.mlp.*", "lr_mult": 0}]
    changed = muon | {"options": {"momentum": 0.5}, "betas": [0.5, 0.5], "groups": groups}
    (second,) = workspace.fit(here, {"optimizer": changed})
    for line in (
        "options.momentum: unset -> 0.5",
        "betas: unset -> [0.5, 0.5]",
        "optimizer.groups: ",
    ):
        assert line in notices.text
    before, after = (read_tensors(each.checkpoint(), "weights/") for each in (first, second))
    assert [".mlp." in name for name in before] == [before[n].equal(after[n]) for n in before]
    (branch,) = workspace.fit({"init_from": first.checkpoint(), "model.num_layers": 1})
    assert branch.result.state == "finished"


def test_an_option_that_needs_more_state_than_was_saved(workspace):
    here = {"run_dir": workspace.folder / "run", "model.num_layers": 1}
    workspace.fit(here, hooks=[Interrupt(at=2)])
    with pytest.raises(InputError, match="adamw looks for the state 'max_exp_avg_sq'"):
        workspace.fit(here, {"optimizer.options.amsgrad": True})
    assert workspace.fit(here)[0].result.state == "finished"


def test_a_class_from_python_is_recorded_and_needed_again(workspace):
    class Local(Untidy):
        pass

    recipe = workspace.recipe({"model.num_layers": 1})
    Trainer(recipe, [Interrupt(at=1)], optimizer=Local).fit()
    stored = Recipe.load(recipe.run_dir / "recipe.yaml")
    with pytest.raises(InputError, match="Local was given in Python"):
        Trainer(stored).fit()
    assert Trainer(stored, optimizer=Local).fit().state == "finished"
    with pytest.raises(InputError, match="takes a class"):
        Trainer(recipe, optimizer=torch.optim.SGD([torch.zeros(1)])).fit()


def test_a_decay_function_of_ones_own(workspace):
    workspace.write(
        "decay.py", "root = lambda t: 1 - t**0.5\nbad = lambda t: 0.5 - t\nnone = print"
    )
    schedule = {"lr_warmup_iters": 2, "lr_decay_iters": 6, "lr_decay_style": "decay.py:root"}
    recipe = workspace.write("own.yaml", f"base: recipe.yaml\nscheduler: {schedule}")
    workspace.file = recipe
    settings = {"optimizer": {"lr": 0.03, "min_lr": 0.01}, "model.num_layers": 1}
    (outcome,) = workspace.fit(settings, {"train.train_iters": 8})
    shares = [1 - math.sqrt(min(n / 4, 1)) for n in range(6)]
    assert outcome.column("lr") == pytest.approx([0, 0.015, *(0.01 + 0.02 * s for s in shares)])
    for name, message in ("bad", "bad(0.6) is -0.1"), ("none", "none(0) fails (TypeError"):
        style = {"scheduler.lr_decay_style": f"{workspace.folder}/decay.py:{name}"}
        with pytest.raises(InputError, match=re.escape(message)):
            make_plan(workspace.recipe(style), (), 1)


@pytest.mark.slow
def test_commands_that_read_a_run_do_not_import_its_optimizer(workspace):
    file = workspace.write("mine.py", "import torch\nclass Mine(torch.optim.SGD): pass\nflat = abs")
    code = {"optimizer.name": f"{file}:Mine", "scheduler.lr_decay_style": f"{file}:flat"}
    (outcome,) = workspace.fit(code, {"data.split": [99, 1], "model.num_layers": 1})
    file.write_text("raise SystemExit('imported')")
    for arguments in ["eval"], ["inspect"], ["export", workspace.folder / "out"]:
        done = command(arguments[0], outcome.result.directory, *arguments[1:])
        assert done.returncode == 0, done.stderr
