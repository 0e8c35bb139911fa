"""A hook cannot give the ranks different weights unnoticed."""

import copy
import functools
import random

import pytest
import torch
from support import on_ranks

from megatron_bridge import Hook, HookError, Trainer
from megatron_bridge.engine.optim.fingerprints import fingerprint

SMALL = {"model.num_layers": 2, "train.train_iters": 3}
BF16 = {"hooks.mixed_precision.dtype": "bf16"}
EMBEDDING = "embedding.word_embeddings.weight"


class Halves(Hook):
    pattern: str = EMBEDDING
    ranks: tuple[int, ...] = (1,)
    handler: str = "on_weights_updated"

    def halve(self, event):
        run = event.run
        is_due = event.handler == self.handler and run.progress.step in (0, 1)
        if is_due and run.ranks.rank in self.ranks:
            for parameter in run.parameters(self.pattern).values():
                parameter.data.mul_(0.5)

    on_model_built = on_weights_updated = halve


class Reads(Hook):
    def on_step_end(self, event):
        if event.run.ranks.is_main:
            event.run.log("peak", event.run.parameters("*norm*").popitem()[1].abs().max())


class ScalesGradients(Hook):
    def on_gradients_ready(self, event):
        for gradient in event.run.gradient_shards(EMBEDDING).values():
            gradient.neg_()


def errors_of(jobs, placement):
    errors = {}
    for name, (recipe, hooks) in jobs.items():
        try:
            errors[name] = Trainer(recipe, hooks, placement=placement).fit().state
        except HookError as error:
            errors[name] = str(error)
    return errors


@pytest.mark.engine
def test_an_edit_on_some_ranks_is_an_error_that_names_the_hook(workspace):
    norm = "decoder.final_layernorm.weight"
    averaged = {"hooks.ema": True, "hooks.evaluation.every": 1, "data.valid": workspace.text_of(2)}
    split = {
        "replicated": ({"parallel.shard": "none"}, Halves()),
        "without saves": ({"parallel.shard": "none", "hooks.checkpoint": False}, Halves()),
        "ZeRO-1": (BF16, Halves()),
        "ZeRO-1, at the start": ({}, Halves(handler="on_model_built")),
        "ZeRO-1, before an evaluation": (averaged, Halves()),
        "ZeRO-2": ({"parallel.shard": "gradients"}, Halves()),
        "tied": ({"parallel.pp": 2, "model.tie_embeddings": True}, Halves()),
        "tensor-parallel": ({"parallel.tp": 2}, Halves(pattern=norm)),
    }
    jobs = {
        name: (workspace.recipe(SMALL, settings), [hook, Reads()] if name == "tied" else [hook])
        for name, (settings, hook) in split.items()
    }
    jobs["alike"] = workspace.recipe(SMALL, averaged), [Halves(ranks=(0, 1)), Reads()]
    unchecked = {"parallel.shard": "none", "numeric_checks.compare_replicas": False}
    jobs["meant"] = workspace.recipe(SMALL, unchecked), [Halves()]
    jobs["gradients"] = workspace.recipe(SMALL, {"parallel.shard": "none"}), [ScalesGradients()]
    errors, on_rank_1 = on_ranks(functools.partial(errors_of, jobs), 2)
    assert errors == on_rank_1
    for name, (_, hook) in split.items():
        expected = f"{hook.pattern} differs between ranks 0 and 1, and hook 'halves' held it"
        assert errors[name].startswith(expected), name
        assert not (jobs[name][0].run_dir / "checkpoints").exists()
    assert errors["alike"] == errors["meant"] == "finished"
    assert "hook 'scales_gradients' could reach it or its gradient" in errors["gradients"]


@pytest.mark.parametrize(
    "write",
    [
        lambda weights: weights.mul_(0.5),
        lambda weights: weights.data.mul_(0.5),
        lambda weights: weights[:2].zero_(),
        lambda weights: torch._foreach_mul_([weights], 0.5),
        lambda weights: weights.detach().cpu().numpy().fill(0),
    ],
)
def test_writing_a_parameter_states_weights_is_an_error(workspace, write):
    class Writes(Hook):
        def on_weights_updated(self, event):
            if event.step == 3:
                write(event.run.parameter_state("mine").weights[EMBEDDING])

    recipe = workspace.recipe(SMALL, BF16, {"hooks.ema": True})
    with pytest.raises(HookError, match=r"hook 'writes' .*read-only"):
        Trainer(recipe, [Writes()]).fit()
    assert not (recipe.run_dir / "checkpoints").exists()


def test_a_parameter_states_weights_copy_and_save_as_plain_tensors(workspace):
    class Keeps(Hook):
        def on_step_end(self, event):
            weights = dict(event.run.parameter_state("mine").weights)
            copy.deepcopy(weights)[EMBEDDING].zero_()
            torch.save(weights, workspace.folder / "weights.pt")

    assert Trainer(workspace.recipe(SMALL), [Keeps()]).fit().state == "finished"
    saved = torch.load(workspace.folder / "weights.pt")[EMBEDDING]
    assert type(saved) is torch.Tensor
    assert saved.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_sees_any_flipped_bit_and_no_alignment(dtype):
    draw = random.Random(0)
    for _ in range(200):
        size, offset = draw.randint(1, 2000), draw.randrange(8)
        values = torch.randn(offset + size, dtype=dtype)[offset:]
        copy = values.clone()
        assert fingerprint(values) == fingerprint(copy)
        copy.view(torch.uint8)[draw.randrange(copy.nbytes)] ^= 1 << draw.randrange(8)
        assert fingerprint(values) != fingerprint(copy)
        assert size < 2 or fingerprint(values) != fingerprint(values.flip(0))
