"""The exponential moving average of the weights, in any layout and precision."""

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2_DP2,
    PP2_VPP2,
    TP2,
    Probe,
    read_tensors,
)

from megatron_bridge import Hook, InputError
from megatron_bridge.hooks import EMA
from megatron_bridge.testing import EventRecorder

pytestmark = pytest.mark.engine

SMALL = {"model.num_layers": 1, "train.micro_batch_size": 8}


class SetsWeights(Hook):
    """To `start` at first, and after update n to `values[n - 1]`, or the last of them."""

    start: float
    values: list[float]
    before = "ema"

    def fill(self, run, value):
        for weight in run.parameters().values():
            weight.data.fill_(value)

    def on_train_start(self, event):
        self.fill(event.run, self.start)

    def on_weights_updated(self, event):
        self.fill(event.run, self.values[min(event.run.progress.updates, len(self.values)) - 1])


def averages(outcomes):
    values = torch.cat(
        [each.flatten() for each in read_tensors(outcomes[0].checkpoint(), "states/ema/").values()]
    )
    assert values.dtype == torch.float32
    return values.unique().tolist()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [ONE_RANK, DP2, TP2, PP2_VPP2, PP2_DP2])
def test_decay_one_half_from_zero_over_one_two_three(workspace, layout):
    settings = {"hooks.ema.decay": 0.5, "train.train_iters": 3}
    outcomes = workspace.fit(
        settings, layout=layout, hooks=[SetsWeights(start=0, values=[1, 2, 3])]
    )
    assert averages(outcomes) == [2.125]


def test_the_average_of_a_bf16_model_is_kept_in_fp32(workspace):
    settings = {
        "hooks": {"ema": {"decay": 0.999}, "mixed_precision": {"dtype": "bf16"}},
        "train.train_iters": 100,
    }
    one_sample = {"train": {"global_batch_size": 1, "micro_batch_size": 1}, "model.num_layers": 1}
    outcomes = workspace.fit(
        settings, one_sample, {"optimizer.lr": 0}, hooks=[SetsWeights(start=1, values=[2])]
    )
    assert {round(value, 4) for value in averages(outcomes)} == {1.0952}


class SkipsStepTwo(Hook):
    def on_gradients_ready(self, event):
        if event.step == 2:
            event.skip("planned")


class PlainMean(EMA):
    def decay_at(self, updates):
        return updates / (updates + 1)


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ([EMA(decay=0.5, on_host=True)], 3.0625),
        ([EMA(decay=0.5, start=2)], 3.25),
        ([EMA(decay=0.5, start="1k samples")], 4),
        ([EMA(decay=0.5, every=2)], 2.5),
        ([EMA(decay=0.5), SkipsStepTwo()], 2.125),
        ([EMA(decay=0.5, warmup=2)], ((1 / 3 + 2 * 2 / 3) / 2 + 3 / 2) / 2 + 2),
        ([PlainMean()], 2.5),
    ],
    ids=["on the host", "start", "not started", "every", "a skip", "warm-up", "a subclass"],
)
def test_the_options_of_the_average(workspace, hooks, expected):
    outcomes = workspace.fit(SMALL, hooks=[SetsWeights(start=0, values=[1, 2, 3, 4]), *hooks])
    assert all(value == pytest.approx(expected, rel=1e-6) for value in averages(outcomes))


def test_before_the_average_starts_the_live_weights_are_evaluated_and_it_says_so(
    workspace, notices
):
    settings = {
        "data.valid": workspace.text_of(3),
        "hooks": {"ema": {"start": 3}, "evaluation": {"every": 2}},
    }
    (outcome,) = workspace.fit(SMALL, settings, hooks=[recorder := EventRecorder()])
    before, after = recorder.values("EvalEnd", "metrics")
    assert (before["val/ema/loss"], before["val/ema/updates"]) == (before["val/loss"], 0)
    assert after["val/ema/loss"] != after["val/loss"]
    assert notices.text.count("ema has not started, so it is evaluated as the live weights") == 1
    assert outcome.column("val/ema/loss") == [before["val/ema/loss"], after["val/ema/loss"]]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_evaluating_the_average_leaves_training_as_it_was(workspace, dtype):
    settings = {"hooks.mixed_precision.dtype": dtype, "data.valid": workspace.text_of(3)}
    evaluating = {"hooks.evaluation": {"every": 1, "at_start": True}}
    plain = workspace.fit(settings, evaluating, layout=PP2_DP2)[0]
    # With a decay this near 1, the average stays at the initial weights.
    averaged = workspace.fit(settings, evaluating, {"hooks.ema.decay": 1 - 1e-12}, layout=PP2_DP2)[
        0
    ]
    for name in ("loss", "val/loss"):
        assert averaged.column(name) == plain.column(name)
    assert averaged.column("val/ema/loss") == pytest.approx(
        [plain.column("val/loss")[0]] * 5, rel=1e-6
    )


class MeasuresTheAverage(Probe):
    def on_last_step(self, event):
        held = sum(
            each.untyped_storage().nbytes() for each in event.run.parameter_state("ema").values()
        )
        self._seen.append((held, sum(each.numel() for each in event.run.parameters().values())))


@pytest.mark.slow
def test_the_average_costs_four_bytes_a_parameter_over_the_data_parallel_size(workspace):
    settings = {"hooks": {"ema": True, "mixed_precision": True}, "train.train_iters": 1}
    for outcome in workspace.fit(settings, layout=(4, {}), hooks=[MeasuresTheAverage()]):
        ((held, parameters),) = outcome.seen
        assert held == pytest.approx(4 * parameters / 4, rel=0.1)


def test_parameter_state_too_early_or_unknown_says_what_to_do(workspace):
    class TooEarly(Hook):
        def on_model_built(self, event):
            event.run.parameter_state("mine")

    class Unknown(Hook):
        def on_train_start(self, event):
            event.run.request_eval(split="train", weights="emma")

    with pytest.raises(InputError, match="Use on_train_start"):
        workspace.fit(hooks=[TooEarly()])
    with pytest.raises(InputError, match="Did you mean ema"):
        workspace.fit({"hooks.ema": True}, hooks=[Unknown()])
