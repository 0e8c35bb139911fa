"""What a pipeline overlaps and frees on NCCL leaves the run as it is, as far as Gloo can show."""

import functools
from unittest.mock import patch

import pytest
import torch
from support import Probe, on_ranks, prose

from megatron_bridge import Trainer
from megatron_bridge.engine import pipeline
from megatron_bridge.engine.compat import versions

pytestmark = [pytest.mark.engine, pytest.mark.slow]

SETTINGS = {
    "model.num_layers": 6,
    "train.global_batch_size": 16,
    "hooks.evaluation.every": 2,
    "hooks.checkpoint": False,
    "hooks.ema": True,
}
PLAIN = {"parallel.pp": 2}
INTERLEAVED = {"parallel.pp": 2, "parallel.vpp": 3, "parallel.overlap_param_gather": True}


class Watcher(Probe):
    """Notes the schedule's options, and each chunk whose reduction or gather it starts."""

    def on_train_start(self, event):
        config = event.run.engine.model.config
        self._seen.append((config.overlap_p2p_comm, config.deallocate_pipeline_outputs))
        for name in ("grad_sync_func", "param_sync_func"):
            starts = getattr(config, name)
            if isinstance(starts, list):
                noted = [functools.partial(self._note, name, *each) for each in enumerate(starts)]
                setattr(config, name, noted)
            elif starts is not None:
                setattr(config, name, functools.partial(self._note, name, 0, starts))

    def _note(self, name, chunk, start, parameters):
        self._seen.append((name, chunk))
        start(parameters)

    def on_metrics_ready(self, event):
        self._seen.append(
            {key: event.metrics.get(key, 0) for key in ("loss", "grad_norm", "val/loss")}
        )


def train_as_on_nccl(recipes, placement):
    options, watchers = pipeline.transfer_options, [Watcher() for _ in recipes]
    with patch.object(
        pipeline, "transfer_options", lambda _, ranks: options(torch.device("cuda"), ranks)
    ):
        for recipe, watcher in zip(recipes, watchers, strict=True):
            Trainer(recipe, [watcher], placement=placement).fit()
    return [watcher.seen for watcher in watchers]


def test_two_replicas_of_a_pipeline_train_as_one_rank_does(workspace):
    settings = SETTINGS | {"data.valid": workspace.write("valid.txt", prose(600))}
    _, *expected = workspace.fit(settings, hooks=[Watcher()])[0].seen
    recipes = [workspace.recipe(settings, layout) for layout in (PLAIN, INTERLEAVED)]
    steps = len(expected)
    for rank, (plain, interleaved) in enumerate(
        on_ranks(functools.partial(train_as_on_nccl, recipes), 4)
    ):
        assert plain[0] == (False, True)
        assert interleaved[0] == (True, versions.WAITS_BEFORE_FREEING_OUTPUTS)
        # The first stage of a plain pipeline reduces during its last backward pass instead.
        assert plain.count(("grad_sync_func", 0)) == (steps if rank >= 2 else 0)
        for chunk in range(3):
            assert interleaved.count(("grad_sync_func", chunk)) == steps
            assert interleaved.count(("param_sync_func", chunk)) == steps
        for seen in (plain, interleaved):
            metrics = [each for each in seen if isinstance(each, dict)]
            assert metrics == [pytest.approx(line, rel=1e-4) for line in expected]
