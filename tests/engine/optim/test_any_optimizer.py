"""Any optimizer class gives what a plain loop over transformers' Llama does, in any layout."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from optimizer_classes import GlobalNorm, Shampoo, Untidy
from random_mixes.hooks import SmallBuckets
from reference_models import Tape, as_llama, llama
from support import Outcome, Workspace, in_one_launch, read_tensors, same_weights

from megatron_bridge import Trainer
from megatron_bridge.optimizers import Muon
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

STEPS, DECAY = 20, 0.1
SGD = {"name": "torch.optim:SGD", "options": {"momentum": 0.9}, "lr": 0.1}
MUON = {"name": "muon", "options": {"ns_dtype": "fp32"}, "lr": 1e-3}
SHAMPOO = {"name": "optimizer_classes:Shampoo", "lr": 0.02}
OPTIMIZERS = {"sgd": SGD, "muon": MUON, "shampoo": SHAMPOO}
LONG = {"train": {"train_iters": STEPS, "global_batch_size": 4, "micro_batch_size": 1}}
ALL_AT_ONCE = {
    "train": LONG["train"] | {"train_iters": 4},
    "optimizer": MUON
    | {
        "groups": [
            {"match": "*.0.self_attention.*", "name": "optimizer_classes:Untidy"},
            {"match": "*.0.mlp.*", "name": "torch.optim:NAdam"},
            {"match": "*.1.*", "name": "optimizer_classes:Langevin"},
            {"match": "*.2.*", "name": "optimizer_classes:Shampoo", "lr_mult": 20},
            {"match": "embedding.*", "name": "torch.optim:Adafactor"},
        ]
    },
}


@pytest.fixture(scope="module")
def space(shared_workspace):
    return shared_workspace


@functools.cache
def taped(space_folder, name):
    space = Workspace(space_folder / name)
    return space.fit(LONG, {"optimizer": OPTIMIZERS[name]}, hooks=[Tape()])[0]


def weights_of(outcome):
    return read_tensors(outcome.checkpoint(), "weights/")


def assert_close(outcome, expected, label=""):
    assert outcome.column("loss") == pytest.approx(expected.column("loss"), rel=1e-4), label
    wanted = weights_of(expected)
    for name, weight in weights_of(outcome).items():
        assert (weight - wanted[name]).abs().max() <= 1e-4, (label, name)


def plain_loop(outcome, make_optimizers):
    """Trains transformers' Llama on the batches of a run, and returns its losses and weights."""
    tape, (model, _) = outcome.hooks[0], llama(tied=True)
    model.load_state_dict(as_llama(tape._start), strict=False)
    parameters = dict(model.named_parameters())
    optimizers, losses = make_optimizers(parameters), []
    schedules = [
        transformers.get_cosine_schedule_with_warmup(each, 0, len(tape.seen)) for each in optimizers
    ]
    for step in tape.seen:
        tokens, labels = (torch.cat([b[k] for b in step["batches"]]) for k in ("tokens", "labels"))
        loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        for each in optimizers + schedules:
            each.step()
        losses.append(loss.item())
    return losses, parameters


def by_decay(parameters):
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": DECAY},
        {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
    ]


def for_all(kind, **options):
    return lambda parameters: [kind(by_decay(parameters.values()), **options)]


def muon_and_adamw(parameters, kind=Muon, **options):
    hidden = [p for name, p in parameters.items() if "_proj" in name]
    others = [p for name, p in parameters.items() if "_proj" not in name]
    return [
        kind(hidden, lr=MUON["lr"], weight_decay=DECAY, **options),
        torch.optim.AdamW(by_decay(others), lr=MUON["lr"], betas=(0.9, 0.95)),
    ]


def assert_matches_plain_loop(outcome, make_optimizers):
    losses, parameters = plain_loop(outcome, make_optimizers)
    assert outcome.column("loss") == pytest.approx(losses, rel=1e-4)
    start = as_llama(outcome.hooks[0]._start)
    for name, weight in as_llama(weights_of(outcome)).items():
        gap, moved = (weight - parameters[name]).abs().max(), (weight - start[name]).abs().max()
        assert gap <= min(1e-4, 0.02 * moved + 1e-6), name


PLAIN = {
    "sgd": for_all(torch.optim.SGD, lr=SGD["lr"], momentum=0.9),
    "muon": functools.partial(muon_and_adamw, ns_dtype="fp32"),
    "shampoo": for_all(Shampoo, lr=SHAMPOO["lr"]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_matches_a_plain_loop(space, name):
    outcome = taped(space.folder, name)
    assert outcome.column("loss")[-1] < outcome.column("loss")[0] - 0.2
    assert_matches_plain_loop(outcome, PLAIN[name])


@pytest.mark.parametrize(
    ("kind", "elementwise"), [(Untidy, True), (Untidy, False), (GlobalNorm, None)]
)
def test_a_class_from_python_matches_a_plain_loop(space, kind, elementwise):
    recipe = space.recipe({"optimizer.elementwise": elementwise})
    hooks = [Tape(), SmallBuckets()]
    outcome = Outcome(result=Trainer(recipe, hooks, optimizer=kind).fit(), hooks=hooks)
    assert_matches_plain_loop(outcome, for_all(kind, lr=recipe.optimizer.lr))


@pytest.mark.slow
def test_a_run_matches_through_resumes_in_other_layouts(space):
    """Steps 1 to 7 on TP2 x DP2, to 14 on PP2 x VPP2 x DP2, and the rest on one rank."""
    layouts = {7: {"tp": 2}, 14: {"pp": 2, "vpp": 2}}
    settings = {
        name: LONG | {"optimizer": each, "run_dir": space.folder / f"resumed {name}"}
        for name, each in OPTIMIZERS.items()
    }
    jobs = {
        (name, stop): (space.recipe(each, {"parallel": layout}), [Interrupt(at=stop)])
        for name, each in settings.items()
        for stop, layout in layouts.items()
    }
    in_one_launch(jobs, nproc=4)
    for name, each in settings.items():
        assert_close(space.fit(each)[0], taped(space.folder, name), name)


@pytest.mark.slow
def test_all_kinds_at_once_match_in_every_layout_and_resume_exactly(space):
    layouts = [
        *({"shard": shard} for shard in ("none", "optimizer", "gradients", "parameters")),
        {"overlap_param_gather": True},
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2},
        {"cp": 2},
    ]
    jobs = {
        str(layout): (space.recipe(ALL_AT_ONCE, {"parallel": layout}), [SmallBuckets()])
        for layout in layouts
    }
    zero3 = {"parallel": layouts[3], "run_dir": space.folder / "all at once"}
    jobs["stopped"] = space.recipe(ALL_AT_ONCE, zero3), [SmallBuckets(), Interrupt(at=2)]
    jobs["resumed"] = space.recipe(ALL_AT_ONCE, zero3), [SmallBuckets()]
    outcomes = in_one_launch(jobs, nproc=2)[0]
    for layout in layouts:
        assert_close(outcomes[str(layout)], space.reference(ALL_AT_ONCE), layout)
    unbroken, resumed = outcomes[str(layouts[3])], outcomes["resumed"]
    assert resumed.history == unbroken.history
    assert same_weights(read_tensors(resumed.checkpoint()), read_tensors(unbroken.checkpoint()))
    stored = read_tensors(space.reference(ALL_AT_ONCE).checkpoint())
    shapes = {key: each.shape for key, each in read_tensors(resumed.checkpoint()).items()}
    assert shapes == {key: each.shape for key, each in stored.items()}


@pytest.mark.slow
def test_experts_adapters_and_half_precision(space):
    moe = {"model.num_layers": 2, "model.moe.num_experts": 4, "optimizer": MUON}
    lora = {"model.num_layers": 2, "hooks.lora.rank": 4, "optimizer": SHAMPOO}
    halves = {
        dtype: moe | {"hooks.mixed_precision.dtype": dtype, "hooks.ema.decay": 0.5}
        for dtype in ("bf16", "fp16")
    }
    cases = {
        "experts": (moe, {"ep": 2}),
        "replicated experts": (moe, {"ep": 2, "shard": "none"}),
        "split experts": (moe, {"tp": 2, "sequence_parallel": True}),
        "adapters": (lora, {"tp": 2}),
        "sharded adapters": (lora, {"shard": "parameters"}),
        "bf16": (halves["bf16"], {"shard": "gradients"}),
        "fp16": (halves["fp16"], {"shard": "optimizer"}),
    }
    jobs = {
        name: (space.recipe(s, {"parallel": layout}), []) for name, (s, layout) in cases.items()
    }
    for name, outcome in in_one_launch(jobs, nproc=2)[0].items():
        if name in halves:
            assert outcome.column("loss") == pytest.approx(
                space.reference(moe).column("loss"), 2e-3
            )
        else:
            assert_close(outcome, space.reference(cases[name][0]), name)


def test_flat_shards_whole_matrices_and_adamw_resume_from_each_other(space):
    here = {
        "run_dir": space.folder / "adamw",
        "train.train_iters": 5,
        "optimizer.betas": [0.9, 0.95],
    }
    torchs = {"optimizer.name": "torch.optim:AdamW"}
    changes = [{}, torchs | {"optimizer.elementwise": False}, torchs, {}, torchs]
    for step, each in enumerate(changes, start=1):
        (outcome,) = space.fit(here, each, hooks=[Interrupt(at=step)])
    assert_close(outcome, space.reference({"train.train_iters": 5}))
