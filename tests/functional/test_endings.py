"""What hooks are told at the edges: in an evaluation outside a run, and at fp16's lowest scale."""

import math

import pytest

from megatron_bridge import Hook, HookError, InputError, Trainer, evaluate_checkpoint
from megatron_bridge.hooks import SpikeGuard


class Ends(Hook):
    fails: bool = False
    _seen: list = []  # noqa: RUF012

    def on_eval_end(self, event):
        if self.fails:
            raise RuntimeError("planted")

    def on_failure(self, event):
        self._seen.append("failure")

    def on_train_end(self, event):
        self._seen.append(event.state)


def test_an_evaluation_ends_for_its_hooks_as_a_run_does(workspace):
    directory = Trainer(workspace.recipe({"data.split": [9, 1]})).fit().directory
    good, bad = Ends(), Ends(fails=True)
    evaluate_checkpoint(directory, hooks=iter([good]))  # which can be read only once
    with pytest.raises(HookError, match="planted"):
        evaluate_checkpoint(directory, hooks=[bad])
    assert (good._seen, bad._seen) == (["finished"], ["failure", "failed"])


def test_one_hook_outside_a_list_is_refused(workspace):
    with pytest.raises(InputError, match="give hooks in a list"):
        Trainer(workspace.recipe(), Ends())


def test_a_value_in_place_of_a_metrics_name_is_refused(workspace):
    class Swaps(Hook):
        def on_step_end(self, event):
            event.run.log(event.loss, 1)

    with pytest.raises(InputError, match=r"hook 'swaps', in on_step_end: log takes a name"):
        Trainer(workspace.recipe(), [Swaps()]).fit()


def test_the_spike_guard_knows_a_fixed_scale_from_any_hook(workspace):
    class Overflows(Hook):
        def on_setup(self, event):
            event.set_precision("fp16", loss_scale=2.0**60)

    guard = SpikeGuard(patience=2, max_rollbacks=0)
    result = Trainer(workspace.recipe(), [Overflows(), guard]).fit()
    assert not math.isfinite(result.metrics["grad_norm"])
    assert (result.state, result.step) == ("stopped", 2)
