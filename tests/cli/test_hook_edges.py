"""Hooks off the usual path: outside a run, given in odd ways, or beside one another."""

import math

import pytest
from typer.testing import CliRunner

from megatron_bridge import Hook, HookError, InputError, Trainer, evaluate_checkpoint
from megatron_bridge.cli import app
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


def test_each_source_is_reported_for_each_set_of_weights(workspace):
    valid = [workspace.text_of(3, "a.txt"), workspace.text_of(5, "b.txt")]
    metrics = Trainer(workspace.recipe({"data.valid": valid, "hooks.ema": {}})).fit().metrics
    assert metrics["val/loss"] != pytest.approx(metrics["val/ema/loss"])
    for prefix in ("val/", "val/ema/"):
        a, b = (metrics[f"{prefix}source/{name}/loss"] for name in "ab")
        assert (3 * a + 5 * b) / 8 == pytest.approx(metrics[f"{prefix}loss"], rel=1e-6)


def test_check_does_not_take_numeric_checks_for_a_removed_hook(workspace):
    checks = {"numeric_checks.params_norm": True, "run_dir": workspace.folder / "run"}
    Trainer(workspace.recipe(checks)).fit()
    same = ["numeric_checks.params_norm=true", "train.train_iters=5"]
    told = CliRunner().invoke(app, ["check", str(workspace.file), *same]).stdout
    assert [line.strip() for line in told.partition("from step 4\n")[2].splitlines()] == [
        "train.train_iters: 4 -> 5"
    ]
