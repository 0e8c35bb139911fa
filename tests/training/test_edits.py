"""Hooks' edits of whole gradients and weights, and the collectives of an update."""

import functools
from collections import Counter

import pytest
import torch
from support import Probe, in_one_launch, on_ranks, read_tensors

from megatron_bridge import Hook, InputError, Trainer

pytestmark = pytest.mark.engine

LR = 0.5
SGD = {
    "model.num_layers": 2,
    "train.train_iters": 3,
    "optimizer": {"name": "torch.optim:SGD", "lr": LR, "weight_decay": 0},
    "scheduler.lr_decay_style": "constant",
}


class MasksSome(Hook):
    """The gradients then wait for a factor that is no power of two."""

    def on_forward_start(self, event):
        event.batch.loss_mask[:, 11:] = 0


class Edits(Probe):
    """Both edits depend on whole rows and columns, and on random numbers."""

    def on_gradients_ready(self, event):
        def centred(name, gradient):
            assert gradient.shape == event.run.parameter_shapes[name]
            event.run.log("edits", 1, reduce="sum")
            return gradient - gradient.mean(0) + 1e-3 * torch.randn_like(gradient)

        event.edit_gradients("*", centred)

    def on_weights_updated(self, event):
        def normalised(name, weight):
            return torch.nn.functional.normalize(weight + 1e-3 * torch.rand_like(weight), dim=1) / 8

        event.edit_weights("*.linear_fc[12].weight", normalised)
        event.edit_weights("embedding.*", normalised)


def weights(outcome, step=None):
    return read_tensors(outcome.checkpoint(step), "weights/")


@pytest.mark.slow
def test_edits_are_made_once_and_alike_in_every_layout(workspace):
    settings = SGD | {"hooks.ema.decay": 0, "model.moe": {"num_experts": 2, "layer_freq": 2}}
    layouts = [
        *({"shard": shard} for shard in ("none", "optimizer", "gradients", "parameters")),
        {"overlap_param_gather": True},
        {"tp": 2, "sequence_parallel": True},
        {"pp": 2},
        {"ep": 2},
    ]
    jobs = {
        str(layout): (workspace.recipe(settings, {"parallel": layout}), [MasksSome(), Edits()])
        for layout in layouts
    }
    (expected,) = workspace.fit(settings, hooks=[MasksSome(), Edits()])
    wanted = weights(expected)
    assert expected.column("edits") == [len(wanted)] * 3
    assert wanted["embedding.word_embeddings.weight"].norm(dim=1) == pytest.approx([1 / 8] * 257)
    for name, outcome in in_one_launch(jobs, nproc=2)[0].items():
        for metric in "edits", "loss", "grad_norm":
            assert outcome.column(metric) == pytest.approx(expected.column(metric), rel=1e-4), name
        torch.testing.assert_close(weights(outcome), wanted, rtol=0, atol=1e-5, msg=name)


class SetsNorm(Probe):
    norm: float
    by: str

    def on_gradients_ready(self, event):
        factor = self.norm / event.grad_norm
        if self.by == "edit":
            event.edit_gradients("*", lambda name, gradient: gradient * factor)
            self._seen.append(sum(each**2 for each in event.norms().values()) ** 0.5)
        elif self.by == "shards":
            for gradient in event.run.gradient_shards().values():
                gradient *= factor
        else:
            for weight in event.run.parameters().values():
                weight.main_grad *= factor


@pytest.mark.parametrize("by", ["edit", "shards", "parameters"])
@pytest.mark.parametrize(("norm", "applied"), [(0.1, 0.1), (30, 1)])
def test_clipping_sees_an_edit(shared_workspace, by, norm, applied):
    settings = SGD | {"train.train_iters": 2, "hooks.checkpoint.every": 1, "model.num_layers": 1}
    (outcome,) = shared_workspace.fit(settings, hooks=[MasksSome(), SetsNorm(norm=norm, by=by)])
    assert outcome.column("grad_norm") == pytest.approx([norm] * 2, rel=1e-5)
    assert outcome.seen == pytest.approx([norm] * 2 if by == "edit" else [], rel=1e-5)
    before, after = weights(outcome, 1), weights(outcome, 2)
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before]).norm()
    assert moved == pytest.approx(LR * applied, rel=1e-4)


class Calls(Hook):
    method: str
    fn: object = lambda name, values: values
    pattern: str = "*"
    rank: int | None = None
    handler: str = ""

    def call(self, event):
        if hasattr(event, self.method):
            self._event = event
        is_due = event.handler == self.handler if self.handler else hasattr(event, self.method)
        if is_due and self.rank in (None, event.run.ranks.rank):
            getattr(self._event, self.method)(self.pattern, self.fn)

    on_gradients_ready = on_weights_updated = on_metrics_ready = call


def test_an_edit_reaches_16_bit_weights_and_later_hooks(shared_workspace):
    class Reads(Probe):
        after = "calls"

        def on_weights_updated(self, event):
            (weight,) = event.run.parameters("*final*").values()
            self._seen.append(weight.unique().tolist())

    value = 1 + 2**-12  # which bf16 rounds to 1
    edit = Calls(
        method="edit_weights", pattern="*final*", fn=lambda _, w: torch.full_like(w, value)
    )
    (run,) = shared_workspace.fit(
        SGD, {"hooks.mixed_precision.dtype": "bf16"}, hooks=[edit, Reads()]
    )
    assert run.seen == [[1.0]] * 3
    assert weights(run)["decoder.final_layernorm.weight"].unique().tolist() == [value]


def test_an_edit_that_is_not_finite_skips_the_update(shared_workspace):
    edit = Calls(method="edit_gradients", fn=lambda name, gradient: gradient / 0)
    assert shared_workspace.fit(SGD, hooks=[edit])[0].column("skipped") == [True] * 3


@pytest.mark.parametrize("method", ["edit_gradients", "edit_weights"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": lambda name, values: None}, "must return a tensor shaped .*, not None"),
        ({"fn": lambda name, values: values[0]}, "must return a tensor shaped .*, not one shaped"),
        ({"fn": "*"}, "takes a pattern and then a function"),
        ({"pattern": "mlp"}, "no parameter matches 'mlp'"),
        ({"handler": "on_metrics_ready"}, "Call edit_.* in on_"),
    ],
)
def test_a_bad_edit_names_its_hook(shared_workspace, method, options, message):
    with pytest.raises(InputError, match=f"hook 'calls'.*{message}"):
        shared_workspace.fit(SGD, hooks=[Calls(method=method, **options)])


def _errors(workspace, placement):
    errors = []
    for method in "edit_gradients", "edit_weights":
        hook = Calls(method=method, rank=1, fn=max)
        with pytest.raises(InputError) as raised:
            Trainer(workspace.recipe(SGD), [hook], placement=placement).fit()
        errors.append(f"only some ranks call {method}('*') of hook 'calls'" in str(raised.value))
    return errors


@pytest.mark.slow
def test_an_edit_on_one_rank_is_an_error_on_all(workspace):
    assert on_ranks(functools.partial(_errors, workspace), 2, timeout=60) == [[True, True]] * 2


class CountsCalls(Probe):
    """The collectives of step 3, Megatron's too."""

    def on_step_start(self, event):
        if event.step == 3:
            self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self._profile.start()

    def on_metrics_ready(self, event):
        if event.step == 3:
            self._profile.stop()
            names = [each.name for each in self._profile.events()]
            self._seen, self._profile = Counter(n for n in names if n.startswith("c10d::")), None


class Idle(Hook):
    def on_weights_updated(self, event):
        pass


@pytest.mark.slow
def test_what_each_costs_in_collectives(workspace):
    cases = {
        "adamw": ({}, []),
        "sgd": ({"optimizer.name": "torch.optim:SGD"}, [Idle()]),
        "muon": ({"optimizer.name": "muon"}, []),
        "deep muon": ({"optimizer.name": "muon", "model.num_layers": 6}, []),
    }
    base = {"model.num_layers": 2, "parallel.overlap_grad_reduce": False}
    jobs = {
        n: (workspace.recipe(base, s), [*hooks, CountsCalls()]) for n, (s, hooks) in cases.items()
    }
    counts = {name: each.seen for name, each in in_one_launch(jobs, nproc=2)[0].items()}
    assert counts["sgd"] == counts["adamw"] != {}
    assert (
        counts["muon"]
        == counts["deep muon"]
        == counts["adamw"] + Counter({"c10d::alltoall_base_": 2})
    )


class Transposes(Hook):
    def on_weights_updated(self, event):
        event.edit_weights("*.linear_proj.weight", lambda name, weight: weight.T)


def test_an_edit_may_return_a_view_of_its_argument(workspace):
    settings = SGD | {"train.train_iters": 1}
    plain, edited = (weights(workspace.fit(settings, hooks=h)[0]) for h in ([], [Transposes()]))
    name = "decoder.layers.0.self_attention.linear_proj.weight"
    assert edited[name].equal(plain[name].T)
