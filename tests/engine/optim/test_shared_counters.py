"""Numbers that an optimizer keeps in a group or on itself, and so shares among parameters."""

import pytest
import torch
from support import in_one_launch, read_tensors, same_weights

from megatron_bridge import Hook
from megatron_bridge.testing import Interrupt

AVERAGING = {"model.num_layers": 2, "optimizer.name": "optimizer_classes:Averaging"}


def weights(outcome):
    return read_tensors(outcome.checkpoint(), "weights/")


class Thaws(Hook):
    def on_step_end(self, event):
        if event.step <= 2:
            event.run.request_lr_scale(event.step - 1, match="decoder.layers.0.*")


def test_groups_whose_rates_are_equal_again_keep_their_own_counters(workspace):
    (unbroken,) = workspace.fit(AVERAGING, hooks=[Thaws()])
    here = {"run_dir": workspace.folder / "stopped"}
    workspace.fit(AVERAGING, here, hooks=[Thaws(), Interrupt(at=4)])
    (resumed,) = workspace.fit(AVERAGING, here, hooks=[Thaws()])
    assert same_weights(weights(resumed), weights(unbroken))


def test_a_resume_changes_an_option_that_is_kept_as_a_tensor(workspace):
    here = AVERAGING | {"run_dir": workspace.folder / "run"}
    before = weights(workspace.fit(here, hooks=[Interrupt(at=2)])[0])
    assert same_weights(weights(workspace.fit(here, {"optimizer.options.gain": 0.0})[0]), before)


@pytest.mark.slow
def test_counters_start_at_zero_for_unfrozen_parameters_in_any_layout(workspace):
    last_stage = {"hooks.finetune.freeze": ["*.layers.1.*", "*.final_layernorm.*", "output_*"]}
    jobs, expected = {}, {}
    for is_flat in True, False:
        settings = AVERAGING | {"optimizer.elementwise": is_flat, "model.tie_embeddings": False}
        one, two = (settings | {"run_dir": workspace.folder / f"{is_flat} {n}"} for n in (1, 2))
        for each in one, two:
            workspace.fit(each, last_stage, hooks=[Interrupt(at=3)])
        expected[is_flat] = weights(workspace.fit(one)[0])
        jobs[is_flat] = workspace.recipe(two, {"parallel.pp": 2}), []
    for is_flat, outcome in in_one_launch(jobs, nproc=2)[0].items():
        torch.testing.assert_close(weights(outcome), expected[is_flat], rtol=0, atol=1e-6)
