"""Initial weights are the same on any number of threads, and a resume draws only what is used."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Probe, read_tensors, same_weights

from megatron_bridge import Hook
from megatron_bridge.models import initial_weights
from megatron_bridge.seeds import derive_seed
from megatron_bridge.testing import Interrupt
from megatron_bridge.training import build

FC1 = "decoder.layers.0.mlp.linear_fc1.weight"


@pytest.mark.parametrize("threads", [1, 4])
def test_a_box_is_cut_from_seeded_tiles(workspace, threads):
    config, seed = workspace.recipe().model, derive_seed(7, "weights", FC1)

    def tile(row, column):
        return np.random.default_rng([seed, row, column]).standard_normal((256, 256), np.float32)

    whole = torch.from_numpy(np.block([[tile(r, c) for c in range(4)] for r in range(4)]))
    shard = SimpleNamespace(name=FC1, parameter=torch.zeros(1))
    box = initial_weights.initial_box(shard, (300, 260), (500, 700), config, 7, threads)
    assert torch.equal(box, whole[300:800, 260:960] * config.init_method_std)


def test_ranks_share_out_the_cores_that_they_have_in_common(monkeypatch):
    def threads_beside(others):
        def gather_objects(mine):
            return [mine, *((host or mine[0], set(cores)) for host, cores in others)]

        return initial_weights.threads_for_drawing(SimpleNamespace(gather_objects=gather_objects))

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert threads_beside([(None, range(8))] * 3) == 2
    assert threads_beside([(None, range(8))] * 15) == 1
    assert threads_beside([(None, range(8, 16)), ("another node", range(8))]) == 8


class NotesDraws(Probe):
    """Works on forked ranks too."""

    def on_setup(self, event):
        self._original = initial_weights.initial_box

        def noting(shard, *arguments):
            self._seen.append(shard.name)
            return self._original(shard, *arguments)

        initial_weights.initial_box = build.initial_box = noting

    def on_train_end(self, event):
        initial_weights.initial_box = build.initial_box = self._original
        self._original = None


def drawn_by_a_resume(workspace, settings, layout=(1, {}), make_hooks=list):
    """Having checked that the resumed run is the unbroken one."""

    def fit(*more, hook):
        return workspace.fit(settings, *more, layout=layout, hooks=[*make_hooks(), hook])[0]

    unbroken, stopped = fit(hook=NotesDraws()), fit(hook=Interrupt(at=2))
    resumed = fit({"run_dir": stopped.result.directory}, hook=NotesDraws())
    assert len(unbroken.seen) > 4
    assert resumed.history == unbroken.history
    assert same_weights(read_tensors(resumed.checkpoint()), read_tensors(unbroken.checkpoint()))
    return set(resumed.seen)


@pytest.mark.slow
@pytest.mark.engine
def test_a_resume_draws_nothing(workspace):
    frozen_base = {"hooks.lora.rank": 2, "hooks.mixed_precision.dtype": "bf16"}
    assert drawn_by_a_resume(workspace, frozen_base) == set()
    assert drawn_by_a_resume(workspace, {}, (2, {"parallel.shard": "parameters"})) == set()


class WithTheOriginal(torch.nn.Module):
    def __init__(self, original):
        super().__init__()
        self.hidden = [original]  # in no checkpoint

    def forward(self, *args, **kwargs):
        with torch.no_grad():
            return self.hidden[0](*args, **kwargs)


class UsesInitialWeights(Hook):
    def on_model_built(self, event):
        self._sum = float(event.run.parameters()[FC1].data.numpy().sum())
        event.patch("decoder.layers.1.mlp.linear_fc2", WithTheOriginal)
        event.freeze("decoder.layers.1.*mlp*")

    def on_step_end(self, event):
        event.run.log("sum", self._sum)


def test_a_resume_draws_the_weights_that_a_hook_uses(workspace):
    drawn = drawn_by_a_resume(workspace, {}, make_hooks=lambda: [UsesInitialWeights()])
    assert drawn == {FC1, "decoder.layers.1.mlp.linear_fc2.weight"}
