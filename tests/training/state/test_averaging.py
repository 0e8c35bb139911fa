"""`init_from` with a list starts from the mean of the checkpoints' weights."""

import shutil

import pytest
import torch
from support import in_one_launch, read_tensors, same_weights

from megatron_bridge import Hook, Recipe
from megatron_bridge.errors import InputError
from megatron_bridge.training.state import averaging

SMALL = {"model.num_layers": 1, "train.train_iters": 3, "hooks.checkpoint.every": 1}
STANDS_STILL = {"model.num_layers": 1, "train.train_iters": 1, "optimizer.lr": 0}


class Counts(Hook):
    """Gives a norm an integer buffer, which grows by `increment` in each step."""

    increment: int

    def on_model_built(self, event):
        def add_buffer(norm):
            norm.register_buffer("count", torch.tensor(2**60 + 1))
            self._norm = norm
            return norm

        event.patch("decoder.final_layernorm", add_buffer)

    def on_step_end(self, event):
        self._norm.count += self.increment


@pytest.fixture(scope="module")
def checkpoints(shared_workspace):
    return [shared_workspace.reference(SMALL).checkpoint(step) for step in (1, 2, 3)]


def weights_of(checkpoint):
    return read_tensors(checkpoint, "weights/")


def mean_of(checkpoints):
    weights = list(map(weights_of, checkpoints))
    return {k: (sum(w[k].double() for w in weights) / len(weights)).float() for k in weights[0]}


def test_the_mean_is_exact_when_it_is_read_in_parts(workspace, checkpoints, monkeypatch):
    monkeypatch.setattr(averaging, "_ELEMENTS_AT_ONCE", 1000)
    recipe = workspace.recipe(STANDS_STILL, {"init_from": checkpoints})
    assert Recipe.load(workspace.write("again.yaml", recipe.to_yaml())) == recipe
    (outcome,) = workspace.fit(STANDS_STILL, {"init_from": checkpoints})
    assert same_weights(weights_of(outcome.checkpoint()), mean_of(checkpoints))


def test_the_mean_is_the_same_in_every_layout(workspace, checkpoints):
    start = STANDS_STILL | {"init_from": checkpoints, "hooks.mixed_precision.dtype": "bf16"}
    layouts = {"tp": {"parallel.tp": 2}, "zero-3": {"parallel.shard": "parameters"}}
    jobs = {name: (workspace.recipe(start, layout), ()) for name, layout in layouts.items()}
    for outcome in in_one_launch(jobs, 2)[0].values():
        assert same_weights(weights_of(outcome.checkpoint()), mean_of(checkpoints))


def test_an_integer_buffer_must_be_equal_in_all(workspace):
    def average(increment):
        (run,) = workspace.fit(SMALL, hooks=[Counts(increment=increment)])
        start = {"init_from": [run.checkpoint(1), run.checkpoint(2)]}
        return workspace.fit(STANDS_STILL, start, hooks=[Counts(increment=0)])[0]

    assert weights_of(average(0).checkpoint())["decoder.final_layernorm.count"] == 2**60 + 1
    with pytest.raises(InputError, match=r"count is of torch\.int64, which cannot be averaged"):
        average(1)


def test_lists_that_are_refused(workspace, checkpoints):
    def other(*changes, hooks=()):
        return workspace.fit(STANDS_STILL, *changes, hooks=hooks)[0].checkpoint()

    first, adapted = checkpoints[0], other({"hooks.lora": {}})
    damaged = shutil.copytree(checkpoints[1], workspace.folder / "damaged")
    (damaged / "rank_00000.bin").unlink()
    for listed, message in [
        ([], "init_from: the list is empty"),
        ([first, "megatron:there"], "Megatron's cannot be averaged"),
        ([first, 3], "expected a path"),
        ([first, workspace.folder / "nowhere"], "nowhere does not exist"),
        ([checkpoints[2], first.parents[1]], "names .*step_00000003 twice"),
        ([first, other({"model.ffn_hidden_size": 64})], "ffn_hidden_size: 64 -> 48"),
        ([first, other(hooks=[Counts(increment=0)])], "count is absent in .*step_00000001"),
        ([first, adapted], "has adapters"),
        ([first, damaged], "damaged is damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            workspace.fit(STANDS_STILL, {"init_from": listed})
    (alone,) = workspace.fit(STANDS_STILL, {"init_from": [adapted], "hooks.lora": {}})
    assert same_weights(weights_of(alone.checkpoint()), weights_of(adapted))
