"""`ModuleOutput.add_loss`, against a plain loop with forward hooks and between layouts."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from reference_models import Tape, llama
from support import assert_same_metrics, fit, in_one_launch, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from megatron_bridge import Hook, HookError, InputError, Recipe, Trainer
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

SHORT = {"train.train_iters": 2, "train.global_batch_size": 4, "hooks.checkpoint": False}
FULL = {"model.recompute_granularity": "full"}
SELECTIVE = {
    "model.recompute_granularity": "selective",
    "model.recompute_modules": ["core_attn", "mlp", "layernorm"],
}
SP = {"parallel.tp": 2, "parallel.sequence_parallel": True}
WEIGHT = 0.5


def mixing(output):
    """Depends on the order of the tokens and of the features, so that no slice would do."""
    ramp = torch.linspace(-1, 2, output.size(-1))
    return ((output.float().cumsum(1) * ramp).mean(-1) + 0.1).square()


class MasksPrompts(Hook):
    def on_batch_ready(self, event):
        event.batch.loss_mask[event.batch.tokens % 3 == 0] = 0


class Penalty(Hook):
    modules = "decoder.layers.1"
    is_random: bool = False

    def on_module_output(self, event):
        event.add_loss("penalty", self.noisy if self.is_random else mixing, WEIGHT)

    @staticmethod
    def noisy(output):
        return mixing(output * torch.rand(output.shape)) * random.random()


class Probed(Hook):
    """Trains a probe that is part of the model, and that the model's own pass never uses."""

    modules = "decoder.layers.1"

    def on_model_built(self, event):
        def add_probe(layer):
            self._probe = layer.probe = nn.Linear(32, 5)
            return layer

        event.patch(self.modules, add_probe)

    def on_module_output(self, event):
        classes = event.batch.labels % 5
        event.add_loss(
            "probe", lambda rows: F.cross_entropy(self._probe(rows).mT, classes, reduction="none")
        )

    def on_loop_end(self, event):
        self._probe = None


class Unscales(Hook):
    def on_gradients_ready(self, event):
        event.run.gradient_shards()


def test_it_trains_as_forward_hooks_on_transformers_llama_do(workspace):
    watched = {
        "embedding": "embed_tokens",
        "decoder.layers.1": "layers.1",
        "decoder.layers.2.mlp": "layers.2.mlp",
        "decoder.layers.3.input_layernorm": "layers.3.input_layernorm",
    }
    settings = {"train.train_iters": 6, "scheduler.lr_decay_style": "constant"}
    settings |= {"optimizer": {"lr": 3e-3, "clip_grad": 1, "weight_decay": 0}}
    hooks = [MasksPrompts(), Penalty(modules=list(watched)), Unscales(), tape := Tape()]
    (outcome,) = workspace.fit(settings, FULL, hooks=hooks)

    model, convert = llama(tied=True)
    model.load_state_dict(convert(tape._start), strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0)
    outputs = []
    for name in watched.values():
        model.model.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2]))
    for line, ours in zip(outcome.metrics, tape.seen, strict=True):
        tokens, labels, mask = (
            torch.cat([b[key] for b in ours["batches"]])
            for key in ("tokens", "labels", "loss_mask")
        )
        assert 0 < mask.mean() < 1
        outputs.clear()
        entropy = F.cross_entropy(model(tokens).logits.mT, labels, reduction="none")
        entropy, penalty = (
            (x * mask).sum() / mask.sum() for x in (entropy, sum(map(mixing, outputs)))
        )
        optimizer.zero_grad()
        (loss := entropy + WEIGHT * penalty).backward()
        for name, gradient in convert(ours["gradients"]).items():
            expected = model.get_parameter(name).grad
            assert (gradient - expected).norm() <= 1e-4 * expected.norm(), (line["step"], name)
        figures = [line[name] for name in ("loss", "loss/cross_entropy", "loss/penalty")]
        assert figures == pytest.approx([loss.item(), entropy.item(), penalty.item()], rel=1e-4)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


DENSE = ["embedding*", "decoder.layers.[12]", "decoder.layers.[12].*", "*.final_layernorm"]
MOE = ["*.1.mlp", "*.shared_experts*"]
MODELS = {
    "llama": ({}, DENSE),
    "gpt": ({"model.family": "gpt", "model.num_query_groups": 4}, DENSE),
    "moe": ({"model.moe": {"num_experts": 2, "shared_expert_intermediate_size": 8}}, MOE),
    "lora": ({"hooks.lora.rank": 2}, ["*.linear_*"]),
}
LAYOUTS = [
    ("llama", {"parallel.tp": 2} | SELECTIVE),
    ("llama", SP | FULL),
    ("llama", {"parallel.cp": 2}),
    ("llama", {"parallel.pp": 2, "parallel.vpp": 2} | FULL),
    ("llama", {"parallel.shard": "parameters"} | FULL),
    ("llama", {"parallel.shard": "gradients"}),
    ("gpt", SP | SELECTIVE),
    ("moe", {"parallel.ep": 2} | SELECTIVE),
    ("lora", SP | FULL),
]


@pytest.mark.slow
def test_every_layout_gives_the_run_of_one_rank(workspace):
    def job(model, layout):
        settings, modules = MODELS[model]
        # The probe is called from a hook, and `every` leaves steps without the penalty.
        hooks = [MasksPrompts(), Penalty(modules=modules, is_random=True, every=2), Probed()]
        return workspace.recipe(SHORT, settings, layout), hooks

    (expected,) = in_one_launch({model: job(model, {}) for model in MODELS}, 1)
    outcomes = in_one_launch({repr(each): job(*each) for each in LAYOUTS}, 2, timeout=100)[0]
    for each in LAYOUTS:
        print(each)
        assert_same_metrics(outcomes[repr(each)], expected[each[0]])
    assert ["loss/penalty" in line for line in expected["llama"].metrics] == [False, True]


def test_a_probe_in_the_model_trains_as_it_does_in_a_loss_at_the_end(workspace):
    class AtTheEnd(Probed):
        def on_module_output(self, event):
            pass

        def on_train_start(self, event):
            layer = event.run.engine.model.chunks[0].decoder.layers[1]
            layer.register_forward_hook(lambda *call: setattr(self, "_rows", call[2][0]))

        def on_loss_computed(self, event):
            logits, classes = self._probe(self._rows.transpose(0, 1)), event.batch.labels % 5
            event.add_loss("probe", F.cross_entropy(logits.mT, classes, reduction="none"))

    ours, expected = (workspace.fit(SHORT, hooks=[hook])[0] for hook in (Probed(), AtTheEnd()))
    for name in ("loss", "loss/probe", "loss/cross_entropy", "grad_norm"):
        assert ours.column(name) == pytest.approx(expected.column(name), rel=1e-5)


def test_dropout_is_untouched_and_recomputation_and_a_resume_change_nothing(workspace):
    def run(*changes, hooks=()):
        hooks = [Penalty(is_random=True), *hooks]
        return workspace.fit(settings, *changes, hooks=hooks)[0]

    settings = SHORT | {"model.dropout": 0.2, "hooks.checkpoint": True}
    expected, (plain,) = run(), workspace.fit(settings)
    assert expected.metrics[0]["loss/cross_entropy"] == pytest.approx(plain.metrics[0]["loss"])
    stopped = run(FULL, hooks=[Interrupt(at=1)])
    assert_same_metrics(run(FULL, {"run_dir": stopped.result.directory}), expected)


def test_the_loss_scale_of_fp16_reaches_it(workspace):
    def norm(changes, hooks):
        return workspace.fit(SHORT, changes, hooks=hooks)[0].metrics[0]["grad_norm"]

    fp16 = {"hooks.mixed_precision": {"dtype": "fp16", "initial_loss_scale": 64}}
    penalty = [Penalty(modules="*.1.input_layernorm")]
    expected = norm({}, penalty)
    assert norm(fp16, penalty) == pytest.approx(expected, rel=0.01)
    assert norm({}, []) != pytest.approx(expected, rel=0.1)


class OwnModel(nn.Module):
    """Nothing uses the output of `side`, and that of `hidden` is edited in place."""

    def __init__(self, reentrant=None, repeats=1):
        super().__init__()
        self.table, self.head = nn.Embedding(257, 8), nn.Linear(8, 257)
        self.hidden, self.side = nn.Linear(8, 8), nn.Linear(8, 3)
        self.reentrant, self.repeats = reentrant, repeats

    def forward(self, tokens):
        rows = self.table(tokens)
        self.side(rows)
        for _ in range(self.repeats):
            if self.reentrant is None:
                rows = self.block(rows)
            else:
                rows = checkpoint(self.block, rows, use_reentrant=self.reentrant)
        return self.head(rows)

    def block(self, rows):
        return self.hidden(rows).relu_()


def own_recipe(workspace, **options):
    model = {"family": OwnModel, "seq_length": 16, "options": options}
    return Recipe.from_dict(workspace.recipe(SHORT).to_dict() | {"model": model})


def test_an_own_model_with_checkpoints_of_its_own(workspace):
    class AtTheEnd(Hook):
        def on_model_built(self, event):
            def keep(module):
                module.register_forward_hook(lambda *call: self._kept.append(mixing(call[2])))
                return module

            self._kept = []
            event.patch(("hidden", "side"), keep)

        def on_loss_computed(self, event):
            event.add_loss("penalty", self._kept.pop() + self._kept.pop(), WEIGHT)

    (expected,) = fit(own_recipe(workspace), [AtTheEnd()])
    for reentrant in (None, False, True):
        recipe = own_recipe(workspace, reentrant=reentrant)
        (outcome,) = fit(recipe, [Penalty(modules=["hidden", "side"])])
        for name in ("loss", "loss/penalty", "grad_norm"):
            assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-5)
    with pytest.raises(InputError, match="hidden runs several times in a forward pass"):
        fit(own_recipe(workspace, reentrant=True, repeats=2), [Penalty(modules="hidden")])


class Does(Hook):
    modules = "decoder.layers.1"
    act: object

    def on_module_output(self, event):
        self.act(event)


OWN_PROBE = nn.Linear(32, 1)


def adds(fn, name="mine", weight=1.0):
    return lambda event: event.add_loss(name, fn, weight)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (adds(torch.sum), r"a tensor of shape \(2, 16\) on cpu, not torch.float32 of shape \(\)"),
        (adds(lambda rows: rows.mean(-1).T), r"not torch.float32 of shape \(16, 2\)"),
        (adds(lambda rows: None), "must return a number for each token.* not None"),
        (adds(torch.zeros(2, 16)), "must be a function of the output, not a Tensor"),
        (adds(mixing, weight="1"), "must be one number"),
        (adds(mixing, name="cross_entropy"), "has a term 'cross_entropy' already"),
        (adds(lambda rows: OWN_PROBE(rows)[..., 0]), "nothing would train it. Add it to the model"),
    ],
)
def test_a_mistake_is_an_error_that_names_the_hook(workspace, act, message):
    with pytest.raises(InputError, match=f"hook 'does', in on_module_output: .*{message}"):
        workspace.fit(hooks=[Does(act=act)])


@pytest.mark.parametrize("module", ["*.1.mlp.experts.0", "*.1.mlp.router", "*.1.*.q_layernorm"])
def test_an_output_that_is_not_a_row_for_each_token_is_refused(workspace, module):
    settings = {"model.moe.num_experts": 2, "model.qk_layernorm": True}
    with pytest.raises(InputError, match=r"cannot be added on .* not a row .* Watch"):
        workspace.fit(settings, hooks=[Penalty(modules=module)])


def test_neither_the_event_nor_the_functions_argument_may_be_kept(workspace):
    class KeepsTheEvent(Does):
        def on_loss_computed(self, event):
            kept.pop().add_loss("late", mixing)

    class KeepsTheArgument(Does):
        def on_loss_computed(self, event):
            event.add_loss("late", mixing(kept.pop()))

    kept = []
    with pytest.raises(InputError, match="Call add_loss in its own event"):
        workspace.fit(hooks=[KeepsTheEvent(act=kept.append)])
    with pytest.raises(InputError, match="hook 'keeps_the_argument' kept the argument"):
        workspace.fit(hooks=[KeepsTheArgument(act=adds(lambda r: kept.append(r) or mixing(r)))])


def on_main(event):
    if event.run.ranks.is_main:
        event.add_loss("mine", mixing, 1e-9)


def by_rank(event):
    event.add_loss("mine", lambda rows: mixing(rows) + event.run.ranks.rank, 1e-9)


def for_even_first_samples(event):
    if event.batch.sample_ids[0] % 2 == 0:
        event.add_loss("mine", mixing)


class UsesAWeight(Probed):
    owner: str

    def on_train_start(self, event):
        self._probe = event.run.engine.model.chunks[0].get_submodule(self.owner)

    def on_module_output(self, event):
        event.add_loss("mine", lambda rows: mixing(rows) * self._probe.weight.sum())


def errors_of(jobs, placement):
    errors = []
    for recipe, hook in jobs:
        with pytest.raises((InputError, HookError)) as error:
            Trainer(recipe, [hook], placement=placement).fit()
        errors.append(str(error.value))
    return errors


@pytest.mark.slow
def test_what_would_split_the_ranks_or_depend_on_the_layout_is_an_error(workspace):
    differ = "hook 'does', in on_module_output: context- or tensor-parallel ranks computed"
    other_layer = "decoder.layers.0.mlp.linear_fc1"
    cases = [
        ({"parallel.tp": 2}, Does(act=on_main), differ),
        ({"parallel.cp": 2}, Does(act=by_rank), differ),
        ({"parallel.tp": 2}, UsesAWeight(owner=other_layer), "Set parallel.tp=1"),
        ({"parallel.shard": "parameters"}, UsesAWeight(owner=other_layer), "the watched layer"),
    ]
    jobs = [(workspace.recipe(SHORT, layout), hook) for layout, hook, _ in cases]
    for errors in on_ranks(functools.partial(errors_of, jobs), 2, timeout=60):
        for error, (_, _, message) in zip(errors, cases, strict=True):
            assert message in error


class Impatient(Does):
    def on_setup(self, event):
        from megatron_bridge.training.passes import module_losses

        module_losses._MOST_SECONDS_APART = 0.2


@pytest.mark.slow
def test_one_rank_does_not_begin_to_gather_features_alone(workspace):
    hook = Impatient(modules="*.linear_fc1", act=on_main)
    with pytest.raises(Exception, match=r"'impatient'.* only some tensor-parallel ranks add"):
        workspace.fit(layout=(2, {"parallel.tp": 2}), hooks=[hook])


@pytest.mark.slow
def test_data_parallel_ranks_may_add_it_for_different_microbatches(workspace):
    settings, hooks = SHORT | {"train.micro_batch_size": 1}, [Does(act=for_even_first_samples)]
    (expected,) = workspace.fit(settings, hooks=hooks)
    layout = 2, {"parallel.shard": "parameters"}
    assert_same_metrics(workspace.fit(settings, layout=layout, hooks=hooks)[0], expected)
    for line in expected.metrics:
        assert line["loss"] == pytest.approx(line["loss/cross_entropy"] + line["loss/mine"])
