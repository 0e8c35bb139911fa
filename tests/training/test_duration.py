"""Durations, batch-size schedules and the learning rate, in real runs."""

import math

import pytest

from megatron_bridge.testing import EventRecorder

NO_ITERS = {"train.train_iters": None}
GROWING = {
    "train.global_batch_size": {0: 8, 32: 16},
    "train.micro_batch_size": 8,
    "model.num_layers": 1,
}


@pytest.mark.parametrize(
    "duration",
    [
        {"train_iters": 7},
        {"train_samples": 80},
        {"train_samples": 65},
        {"train_tokens": 1280},
        {"train_epochs": 2.5},
    ],
)
def test_a_batch_size_schedule_under_every_kind_of_duration(workspace, duration):
    settings = {"train": duration, "data.train": workspace.text_of(32)}
    (outcome,) = workspace.fit(NO_ITERS, GROWING, settings, hooks=[recorder := EventRecorder()])
    assert outcome.column("samples") == [8, 16, 24, 32, 48, 64, 80]
    assert outcome.column("tokens") == [16 * samples for samples in outcome.column("samples")]
    assert recorder.values("StepEnd", "is_last") == [False] * 6 + [True]
    assert (outcome.result.state, outcome.result.progress.fraction) == ("finished", 1.0)


@pytest.mark.parametrize(
    ("duration", "scheduler", "positions", "warmup", "decay"),
    [
        (
            {"train_samples": 160},
            {"lr_warmup_samples": 64, "lr_decay_samples": 128},
            "samples",
            64,
            128,
        ),
        ({"train_samples": 160}, {"lr_warmup_fraction": 0.4}, "samples", 64, 160),
        ({"train_iters": 12}, {"lr_warmup_iters": 6, "lr_decay_iters": 10}, "step", 6, 10),
        ({"train_tokens": 2560}, {"lr_warmup_iters": 6}, "step", 6, 12),
    ],
)
def test_warm_up_and_decay_end_where_the_recipe_says_while_the_batch_grows(
    workspace, duration, scheduler, positions, warmup, decay
):
    settings = {"train": duration, "scheduler": {"lr_decay_style": "linear", **scheduler}}
    (outcome,) = workspace.fit(
        NO_ITERS, GROWING, settings, {"optimizer": {"lr": 0.01, "min_lr": 0.002}}
    )
    before_each_step = [0, *outcome.column(positions)[:-1]]
    assert warmup in before_each_step
    assert outcome.column("lr") == pytest.approx(
        [
            0.01 * at / warmup
            if at <= warmup
            else 0.002 + 0.008 * max(0, decay - at) / (decay - warmup)
            for at in before_each_step
        ]
    )


@pytest.mark.engine
@pytest.mark.parametrize(
    ("scheduler", "formula"),
    [
        ({"lr_decay_style": "constant"}, lambda at: 1),
        ({"lr_decay_style": "cosine"}, lambda at: (1 + math.cos(math.pi * (at - 2) / 8)) / 2),
        ({"lr_decay_style": "inverse-square-root"}, lambda at: math.sqrt(2 / at)),
        ({"lr_decay_style": "wsd", "lr_wsd_decay_fraction": 0.4}, lambda at: min(1, (10 - at) / 4)),
    ],
)
def test_each_decay_style_follows_its_formula(workspace, scheduler, formula):
    settings = {"scheduler": {"lr_warmup_iters": 2, **scheduler}, "train.train_iters": 10}
    (outcome,) = workspace.fit(GROWING, settings)
    expected = [0, 0.5, *map(formula, range(2, 10))]
    assert outcome.column("lr") == pytest.approx([3e-3 * share for share in expected])


def test_a_trial_run_may_end_inside_its_warm_up(workspace):
    (outcome,) = workspace.fit({"scheduler.lr_warmup_iters": 100, "train.train_iters": 2})
    assert outcome.column("lr") == pytest.approx([0, 3e-5])


@pytest.mark.slow
def test_ten_samples_in_batches_of_six_on_three_ranks(workspace):
    settings = {"train": {"train_iters": 5, "global_batch_size": 6, "micro_batch_size": 1}}
    outcomes = workspace.fit(
        settings, {"data.train": workspace.text_of(10)}, layout=(3, {}), hooks=[EventRecorder()]
    )
    trained = {step: [] for step in range(1, 6)}
    for outcome in outcomes:
        (recorder,) = outcome.hooks
        assert [m["samples"] for m in recorder.values("MetricsReady", "metrics")] == [
            6,
            12,
            18,
            24,
            30,
        ]
        for step, ids in recorder.values("ForwardStart", "step", "sample_ids"):
            trained[step] += ids
    assert [tuple(ids) for ids in trained.values()] == recorder.values("StepStart", "sample_ids")
    order = [sample for ids in trained.values() for sample in ids]
    assert [sorted(order[start : start + 10]) for start in (0, 10, 20)] == [list(range(10))] * 3
