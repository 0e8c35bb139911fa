"""`BatchReady`: one edit of each microbatch, in training and in evaluation."""

import functools
import random

import numpy as np
import pytest
import torch
from support import Probe, assert_same_metrics, in_one_launch, on_ranks

from megatron_bridge import Hook, InputError, Recipe, Trainer, evaluate_checkpoint
from megatron_bridge.testing import EventRecorder, Interrupt

pytestmark = pytest.mark.engine

SHORT = {"train.train_iters": 2, "train.global_batch_size": 4}


@pytest.fixture
def settings(workspace):
    """Two sources, and validation data that leaves padding rows."""
    sources = [{"path": workspace.text_of(n, f"{n}.txt")} for n in (3, 2)]
    return SHORT | {"data.train": sources, "data.valid": sources}


class Does(Hook):
    act: object

    def on_batch_ready(self, event):
        self.act(event.batch)


class Augments(Probe):
    """Edits every field, at random, by each row's seed."""

    def on_batch_ready(self, event):
        batch = event.batch
        batch.loss_mask.fill_(1)
        cuts = [random.Random(seed).randrange(1, 16) for seed in event.seeds]
        for row, cut in enumerate(cuts):
            batch.tokens[row, cut] += 1  # a second edit would show
            batch.labels[row, :cut] = -100
            batch.position_ids[row, cut:] *= 2
        batch["document_lengths"] = torch.tensor([[cut, 16 - cut] for cut in cuts])


class Draws(Hook):
    def on_batch_ready(self, event):
        event.batch.tokens[:, :3] = torch.tensor([random.randrange(99), np.random.randint(99), 0])
        event.batch.tokens[:, 2] = torch.randint(99, (len(event.batch.tokens),))


@pytest.mark.slow
def test_the_edited_run_is_the_same_in_every_layout(workspace, settings):
    def job(layout, *hooks):
        return workspace.recipe(settings, layout, {"hooks.checkpoint": False}), [Augments(), *hooks]

    layouts = [{}, {"parallel.cp": 2}, {"parallel.pp": 2, "parallel.vpp": 2}]
    jobs = {repr(layout): job(layout, Draws()) for layout in layouts}
    outcomes = in_one_launch(jobs | {"rows": job({"train.micro_batch_size": 1})}, 2, timeout=100)[0]
    (expected,) = in_one_launch({"batches": job({}, Draws()), "rows": job({})}, 1)
    assert_same_metrics(outcomes.pop("rows"), expected["rows"])
    for outcome in outcomes.values():
        assert_same_metrics(outcome, expected["batches"])


def test_a_resume_and_an_evaluation_of_the_checkpoint_draw_the_same(workspace, settings):
    (expected,) = workspace.fit(settings, hooks=[Augments(), Draws()])
    (stopped,) = workspace.fit(settings, hooks=[Augments(), Draws(), Interrupt(at=1)])
    folder = stopped.result.directory
    (resumed,) = workspace.fit(settings, {"run_dir": folder}, hooks=[Augments(), Draws()])
    assert resumed.history == expected.history
    edited = evaluate_checkpoint(folder, hooks=[Augments(), Draws()])["val/loss"]
    assert edited == expected.metrics[-1]["val/loss"] != evaluate_checkpoint(folder)["val/loss"]


def test_losses_follow_the_edit_and_padding_stays_masked(workspace, settings):
    class OnlyTheSecondSource(Probe):
        def on_batch_ready(self, event):
            event.batch.loss_mask[:] = event.batch.source_ids[:, None] != 0

        def on_eval_batch_end(self, event):
            self._seen += event.batch.loss_mask.sum(1).tolist()

    frozen = {"optimizer.groups": [{"match": "*", "lr_mult": 0}], "train.train_iters": 1}
    (plain,) = workspace.fit(settings, frozen)
    (edited,) = workspace.fit(settings, frozen, hooks=[OnlyTheSecondSource()])
    assert edited.seen == [0, 0, 0, 16, 16, 0]
    for prefix in ("", "val/"):
        (second,) = (
            k for k in edited.metrics[0] if k.startswith(f"{prefix}source") and "loss" in k
        )
        assert edited.metrics[0][f"{prefix}loss"] == pytest.approx(plain.metrics[0][second])


def test_the_fields_say_what_the_batch_is_for_and_looking_changes_no_bit(workspace, settings):
    class EvaluatesOnTrainingData(Hook):
        def on_step_end(self, event):
            event.run.request_eval(split="train", samples=2)

    hooks = [EvaluatesOnTrainingData(), recorder := EventRecorder(every=2)]
    seen, unseen = (workspace.fit(settings, hooks=each)[0] for each in (hooks, hooks[:1]))
    assert seen.history == unseen.history
    assert sorted(recorder.values("BatchReady", "step", "split", "training")) == [
        *[(1, "train", False), (2, "train", False)],
        *[(2, "train", True)] * 2,
        *[(2, "valid", False)] * 3,
    ]


class Items(torch.utils.data.Dataset):
    def __init__(self):
        self.items = [{"input_ids": torch.arange(17) + n, "extra": torch.ones(3)} for n in range(2)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def test_an_edit_reaches_neither_the_dataset_nor_another_microbatch(workspace):
    class Edits(Probe):
        _buffer: torch.Tensor = torch.zeros(2)

        def on_batch_ready(self, event):
            event.batch.tokens.add_(100)
            event.batch["extra"] *= 2
            event.batch["own"] = self._buffer.add_(1)

        def on_loss_ready(self, event):
            self._seen.append([int(event.batch[name].max()) for name in ("tokens", "extra", "own")])

    recipe = workspace.recipe(SHORT)
    Trainer(recipe, [hook := Edits()], datasets={"train": (dataset := Items())}).fit()
    assert hook.seen == [[116, 2, number] for number in (1, 2, 3, 4)]
    torch.testing.assert_close(dataset.items, Items().items)


def test_positions_and_document_boundaries_take_effect(workspace):
    def first_loss(act):
        return workspace.fit(SHORT, {"train.train_iters": 1}, hooks=[Does(act=act)])[0].metrics[0][
            "loss"
        ]

    halves = torch.full((2, 2), 8)
    edits = [len, lambda b: b.position_ids.mul_(9), lambda b: b.update(document_lengths=halves)]
    assert len(set(map(first_loss, edits))) == 3


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda b: b.tokens.fill_(257), r"'tokens'\] must lie in \[0, 257\), but has 257"),
        (lambda b: b.labels.fill_(300), r"'labels'\] must lie in"),
        (lambda b: b.position_ids.add_(1), r"'position_ids'\] must lie in \[0, 16\)"),
        (lambda b: b.loss_mask.fill_(torch.nan), r"'loss_mask'\] must lie in"),
        (lambda b: b.source_ids.fill_(1), r"'source_ids'\] must lie in"),
        (lambda b: b.sample_ids.add_(1), r"'sample_ids'\] is read-only"),
        (lambda b: b.update(tokens=b.tokens.float()), r"'tokens'\] must stay torch.int64"),
        (lambda b: b.update(tokens=b.tokens[:, :8]), r"'tokens'\] must stay a tensor of shape"),
        (lambda b: b.pop("labels"), r"'labels'\] must stay a tensor"),
        (lambda b: b.update(note="text"), r"'note'\] must be a tensor, not a str"),
        (lambda b: b.update(document_lengths=torch.ones(2, 2).long()), "sum to seq_length"),
    ],
)
def test_an_edit_that_cannot_take_effect_is_refused_by_name(workspace, act, message):
    gpt = {"model.family": "gpt", "model.num_query_groups": 4, "model.num_layers": 1}
    with pytest.raises(InputError, match=f"hook does, in on_batch_ready: .*{message}"):
        workspace.fit(gpt, hooks=[Does(act=act)])


def bigrams():
    return torch.nn.Embedding(257, 257)


def test_an_edit_that_an_own_model_would_ignore_is_refused(workspace):
    model = {"family": bigrams, "seq_length": 16}
    recipe = Recipe.from_dict(workspace.recipe().to_dict() | {"model": model})
    with pytest.raises(InputError, match=r"would ignore the edit of batch\['position_ids'\]"):
        Trainer(recipe, [Does(act=lambda batch: batch.position_ids.add_(1))]).fit()


class EditsOnMain(Hook):
    training: bool

    def on_batch_ready(self, event):
        if event.run.ranks.is_main and event.training == self.training:
            event.batch.tokens[0, 0] += 1


def expect_unequal_edits(jobs, placement):
    for recipe, hook in jobs:
        with pytest.raises(InputError, match=r"hook edits_on_main, .* edited it differently"):
            Trainer(recipe, [hook], placement=placement).fit()
    return len(jobs)


@pytest.mark.slow
def test_an_edit_on_some_of_the_ranks_that_share_a_batch_is_an_error(workspace, settings):
    jobs = [
        (workspace.recipe(settings, {f"parallel.{kind}": 2}), EditsOnMain(training=training))
        for kind, training in [("tp", True), ("pp", False)]
    ]
    assert on_ranks(functools.partial(expect_unequal_edits, jobs), 2, timeout=60) == [2, 2]
