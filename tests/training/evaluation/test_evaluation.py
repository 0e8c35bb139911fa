"""Every sample counts exactly once."""

import pytest
import torch
import torch.nn.functional as F
from support import ONE_RANK, PP2_VPP2, TP2, Probe

from megatron_bridge import Hook, HookError, Trainer, evaluate_checkpoint
from megatron_bridge.testing import EventRecorder

AT_START = {
    "hooks.evaluation.at_start": True,
    "train.train_iters": 1,
    "train.global_batch_size": 12,
}


class KeepsEvaluatedRows(Probe):
    def on_eval_batch_end(self, event):
        batch, logits = event.batch, event.logits()
        if event.run.ranks.tp_rank == 0 and event.run.progress.step == 0:
            losses = F.cross_entropy(logits.transpose(1, 2), batch.labels, reduction="none")
            torch.testing.assert_close(event.token_losses, losses)
            rows = zip(batch.sample_ids.tolist(), losses.mean(1).tolist(), strict=True)
            self._seen += [row for row in rows if row[0] >= 0]
            event.run.log("tokens_seen", batch.loss_mask.sum(), reduce="sum")


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    ("layout", "size"),
    [(ONE_RANK, 131), ((3, {}), 7), ((3, {}), 1), (TP2, 7), (PP2_VPP2, 1), (PP2_VPP2, 129)],
)
def test_each_sample_counts_once(workspace, layout, size):
    valid = {"data.valid": workspace.text_of(size)}
    outcomes = workspace.fit(
        AT_START, valid, layout=layout, hooks=[EventRecorder(), KeepsEvaluatedRows()]
    )
    rows = sorted(row for outcome in outcomes for row in outcome.seen)
    assert [sample for sample, _ in rows] == list(range(size))
    expected = {"val/loss": sum(loss for _, loss in rows) / size, "val/tokens_seen": 16 * size}
    for outcome in outcomes:
        assert outcome.hooks[0].values("EvalEnd", "metrics")[0] == pytest.approx(expected, rel=1e-6)
    assert outcomes[0].metrics[0] == pytest.approx(
        {"step": 0, "samples": 0, "tokens": 0, **expected}
    )


@pytest.mark.parametrize(("samples", "expected"), [(4, [0, 5, 10, 15]), (999, list(range(20)))])
def test_a_limited_evaluation_spreads_over_the_split(workspace, samples, expected):
    settings = {"data.valid": workspace.text_of(20), "hooks.evaluation.samples": samples}
    (outcome,) = workspace.fit(AT_START, settings, hooks=[KeepsEvaluatedRows()])
    assert [sample for sample, _ in outcome.seen] == expected


@pytest.mark.parametrize(("every", "steps"), [(2, [2, 4, 5]), (5, [5]), (None, [5])])
def test_validation_follows_its_interval_and_the_test_comes_last(workspace, every, steps):
    settings = {"data.split": "98,1,1", "hooks.evaluation.every": every, "train.train_iters": 5}
    (outcome,) = workspace.fit(settings, hooks=[recorder := EventRecorder()])
    assert [line["step"] for line in outcome.metrics if "val/loss" in line] == steps
    assert [line["step"] for line in outcome.metrics if "test/loss" in line] == [5]
    assert recorder.values("EvalStart", "split") == ["valid"] * len(steps) + ["test"]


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


def test_each_source_is_reported_for_each_set_of_weights(workspace):
    valid = [workspace.text_of(3, "a.txt"), workspace.text_of(5, "b.txt")]
    metrics = Trainer(workspace.recipe({"data.valid": valid, "hooks.ema": {}})).fit().metrics
    assert metrics["val/loss"] != pytest.approx(metrics["val/ema/loss"])
    for prefix in ("val/", "val/ema/"):
        a, b = (metrics[f"{prefix}source/{name}/loss"] for name in "ab")
        assert (3 * a + 5 * b) / 8 == pytest.approx(metrics[f"{prefix}loss"], rel=1e-6)
