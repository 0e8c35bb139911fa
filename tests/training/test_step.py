"""The loss, the update and the faults around them."""

import math
import zlib

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2,
    PP2_DP2,
    PP2_VPP2,
    TP2,
    Probe,
    Weights,
    adam_states,
    assert_same_zeros,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook, HookError, InputError, Trainer
from megatron_bridge.engine.model.cross_entropy import OutputLayer
from megatron_bridge.launch.local import RankError
from megatron_bridge.testing import EventRecorder

pytestmark = pytest.mark.engine


def test_the_loss_is_a_sum_over_tokens_and_no_mean_of_means(workspace, monkeypatch):
    """Microbatches of one token at loss 2, and of nine at loss 10."""
    token_losses = OutputLayer.token_losses
    two = [{"tokens": [0] * count, "labels": [loss] * count} for loss, count in [(2, 1), (10, 9)]]

    def label_as_loss(self, hidden, labels):
        losses, logsumexp = token_losses(self, hidden, labels)
        return losses * 0 + labels, logsumexp

    class ReadsTokenLosses(Hook):
        def on_loss_computed(self, event):
            pass

    monkeypatch.setattr(OutputLayer, "token_losses", label_as_loss)
    settings = {"train": {"train_iters": 1, "global_batch_size": 2, "micro_batch_size": 1}}
    datasets = {"train": two, "valid": two}
    result = Trainer(workspace.recipe(settings), [ReadsTokenLosses()], datasets=datasets).fit()
    assert result.metrics["loss"] == pytest.approx(9.2)
    assert result.metrics["val/loss"] == pytest.approx(9.2)


class MaskSamples(Hook):
    """Step 1 masks the global batch's second half, step 2 all of it, later steps ragged parts."""

    def on_step_start(self, event):
        self._masked = {1: event.sample_ids[4:], 2: event.sample_ids}.get(event.step, ())

    def on_forward_start(self, event):
        for row, sample in enumerate(event.batch.sample_ids.tolist()):
            kept = 0 if sample in self._masked else 16 if event.step == 1 else sample % 16 + 1
            event.batch.loss_mask[row, kept:] = 0


@pytest.mark.slow
def test_masked_samples_and_ranks_count_for_nothing(workspace):
    constant = {"scheduler.lr_decay_style": "constant"}
    two_ranks = workspace.fit(constant, layout=DP2, hooks=[MaskSamples(), Weights()])
    (one_rank,) = workspace.fit(constant, {"train.micro_batch_size": 8}, hooks=[MaskSamples()])
    (first_half,) = workspace.fit({"train.global_batch_size": 4, "train.train_iters": 1})
    for name in ("loss", "grad_norm"):
        assert two_ranks[0].column(name)[0] == pytest.approx(first_half.column(name)[0], rel=1e-5)
        assert two_ranks[0].column(name) == pytest.approx(one_rank.column(name), rel=1e-4)
    assert two_ranks[0].column("skipped") == [False, True, False, False]
    assert same_weights(weights_at(2, two_ranks), weights_at(1, two_ranks))
    assert all(weight.isfinite().all() for weight in weights_at(4, two_ranks).values())


class PoisonOneGradient(Probe):
    value: float

    def on_backward_start(self, event):
        if event.step == 2 and event.run.ranks.rank == 3 and event.microbatch == 0:
            (weight,) = event.run.parameters("decoder.final_layernorm.weight").values()
            weight.main_grad[0] = self.value

    def on_step_end(self, event):
        optimizer = event.run.engine.optimizer
        states = adam_states(event.run).values()
        content = b"".join(t.numpy().tobytes() for each in states for t in each.values())
        lr = optimizer.updates.lr_metrics()["lr"]
        self._seen.append((zlib.crc32(content), lr, event.run.progress.updates))


@pytest.mark.slow
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_one_ranks_bad_gradient_skips_the_update_everywhere(workspace, value):
    hooks = [EventRecorder(), Weights(), PoisonOneGradient(value=value)]
    outcomes = workspace.fit(layout=PP2_DP2, hooks=hooks)
    for outcome in outcomes:
        recorder = outcome.hooks[0]
        assert recorder.values("UpdateSkipped", "step", "reason") == [
            (2, "the gradients are not finite")
        ]
        assert recorder.values("GradientsReady", "step") == [1, 3, 4]
        assert outcome.seen[0] == outcome.seen[1] != outcome.seen[2]
        assert len(set(recorder.values("StepStart", "sample_ids"))) == 4
    assert same_weights(weights_at(1, outcomes), weights_at(2, outcomes))
    assert outcomes[0].column("samples") == [8, 16, 24, 32]
    assert outcomes[0].column("grad_norm")[1] is None


@pytest.mark.slow
def test_tied_embeddings_stay_equal_and_count_once_under_clipping(workspace):
    clipped = {"optimizer.clip_grad": 0.05, "numeric_checks.num_zeros": True}
    outcomes = workspace.fit(clipped, layout=PP2_DP2, hooks=[Weights()])
    (expected,) = workspace.fit(clipped, hooks=[Weights()])
    for outcome in outcomes:
        assert "embedding.word_embeddings.weight" in [block[0] for block in outcome.seen[4]]
    assert min(expected.column("grad_norm")) > 0.05
    assert outcomes[0].column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
    assert_same_zeros(outcomes[0], expected)
    torch.testing.assert_close(
        weights_at(4, outcomes), weights_at(4, [expected]), rtol=0, atol=1e-4
    )


class EditBatch(Probe):
    def on_forward_start(self, event):
        batch = event.batch
        self._seen.append((event.step, event.microbatch, event.chunk, batch.tokens.tolist()))
        batch.tokens.add_(1).remainder_(256)
        batch["labels"] = (batch.labels + 1) % 256
        batch.loss_mask[:, ::2] = 0


@pytest.mark.slow
def test_each_chunk_gets_the_same_unedited_samples_and_counts_them_once(workspace):
    outcomes = workspace.fit(layout=PP2_VPP2, hooks=[EditBatch()])
    (expected,) = workspace.fit(hooks=[EditBatch()])
    tokens = {(step, microbatch): rows for step, microbatch, _, rows in expected.seen}
    for outcome in outcomes:
        assert len(outcome.seen) == 2 * len(expected.seen)
        assert all(rows == tokens[step, microbatch] for step, microbatch, _, rows in outcome.seen)
    assert outcomes[0].column("samples") == [8, 16, 24, 32]
    assert outcomes[0].column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)


class ExtraLosses(Hook):
    through_logits: bool

    def on_loss_computed(self, event):
        logsumexp = event.logits().logsumexp(-1) if self.through_logits else event.logsumexp
        event.add_loss("z", logsumexp.square(), weight=0.1)


@pytest.mark.slow
def test_added_losses_have_gradients_and_depend_on_no_layout(workspace):
    (plain,) = workspace.fit()
    (expected,) = workspace.fit(hooks=[ExtraLosses(through_logits=True)])
    first = expected.metrics[0]
    assert first["loss/cross_entropy"] == pytest.approx(plain.metrics[0]["loss"])
    assert first["loss"] == pytest.approx(first["loss/cross_entropy"] + 0.1 * first["loss/z"])
    assert first["grad_norm"] != pytest.approx(plain.metrics[0]["grad_norm"], rel=1e-3)
    for layout, through_logits in [(TP2, True), (TP2, False), (PP2_DP2, False)]:
        hooks = [ExtraLosses(through_logits=through_logits)]
        outcome = workspace.fit({"train.micro_batch_size": 1}, layout=layout, hooks=hooks)[0]
        for name in ("loss", "loss/z", "grad_norm"):
            assert outcome.column(name) == pytest.approx(expected.column(name), rel=1e-4)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_a_hook_that_only_looks_changes_no_bit(workspace, dtype):
    settings = {"hooks.mixed_precision.dtype": dtype}
    (plain,), (watched,) = workspace.fit(settings), workspace.fit(settings, hooks=[EventRecorder()])
    assert watched.history == plain.history


def test_a_scalar_loss_is_refused(workspace):
    class Scalar(Hook):
        def on_loss_computed(self, event):
            event.add_loss("z", event.logsumexp.mean())

    with pytest.raises(InputError, match=r"'scalar'.*a value for each token, shaped \(2, 16\)"):
        workspace.fit(hooks=[Scalar()])


class DrawsRandomNumbers(Hook):
    modules = "*.mlp"

    def on_step_start(self, event):
        torch.rand(3)

    on_forward_start = on_module_output = on_backward_start = on_step_start


@pytest.mark.slow
@pytest.mark.parametrize("layout", [ONE_RANK, TP2])
def test_dropout_is_disturbed_by_no_hook_evaluation_or_recomputation(workspace, layout):
    def losses(*settings, hooks=()):
        checked = {"model.dropout": 0.2, "numeric_checks.replica_hash_every": 1}
        return workspace.fit(checked, *settings, layout=layout, hooks=hooks)[0].column("loss")

    expected = losses()
    evaluating = {"data.valid": workspace.text_of(3), "hooks.evaluation.every": 1}
    assert losses(evaluating, hooks=[DrawsRandomNumbers()]) == expected
    assert losses({"model.recompute_granularity": "full"}) == pytest.approx(expected, rel=1e-6)
    assert losses({"model.dropout": 0.0}) != pytest.approx(expected, rel=1e-4)


def test_the_first_matching_group_sets_rate_and_decay(workspace):
    class Groups(Probe):
        def on_train_start(self, event):
            optimizer = event.run.engine.optimizer
            names = {id(slot.master): slot.shard.name for slot in optimizer.slots}
            for group in optimizer.megatron.param_groups:
                self._seen += [
                    (names[id(p)], (group["lr"], group["weight_decay"])) for p in group["params"]
                ]

    groups = [
        {"match": "decoder.layers.0.mlp.*", "lr_mult": 0},
        {"match": "decoder.layers.0.*", "lr_mult": 2},
        {"match": "*final_layernorm*", "weight_decay": 0.3},
    ]
    settings = {"optimizer": {"lr": 0.5, "groups": groups}, "train.train_iters": 1}
    (outcome,) = outcomes = workspace.fit(settings, hooks=[Weights(), Groups()])
    seen = dict(outcome.seen)
    assert seen["decoder.layers.0.mlp.linear_fc1.weight"] == (0.0, 0.1)
    assert seen["decoder.layers.0.self_attention.linear_qkv.weight"] == (1.0, 0.1)
    assert seen["decoder.layers.0.input_layernorm.weight"] == (1.0, 0.0)
    assert seen["decoder.layers.1.input_layernorm.weight"] == (0.5, 0.0)
    assert seen["decoder.final_layernorm.weight"] == (0.5, 0.3)
    before, after = weights_at(0, outcomes), weights_at(1, outcomes)
    unmoved = [name for name in before if torch.equal(before[name], after[name])]
    assert sorted(unmoved) == [f"decoder.layers.0.mlp.linear_fc{i}.weight" for i in (1, 2)]


class Gain(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, torch.nn.Parameter(1 + torch.randn(32) / 10)

    def forward(self, *args, **kwargs):
        output, bias = self.inner(*args, **kwargs)
        return output * self.gain, bias


class FreezeAndPatch(Hook):
    def on_model_built(self, event):
        event.patch("decoder.layers.3.mlp", Gain)
        if event.run.ranks.is_main:
            event.freeze("embedding.*")
            event.freeze("decoder.layers.[01].*")


@pytest.fixture(scope="module")
def patched_run(shared_workspace):
    return shared_workspace.fit(hooks=[FreezeAndPatch()])[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "recompute"), [(ONE_RANK, "full"), (PP2_DP2, None), (PP2_VPP2, "full"), (TP2, None)]
)
def test_frozen_and_patched_models_train_alike_in_any_layout(
    workspace, patched_run, layout, recompute
):
    settings = {"model.recompute_granularity": recompute}
    outcomes = workspace.fit(settings, layout=layout, hooks=[FreezeAndPatch(), Weights()])
    for name in ("loss", "grad_norm"):
        assert outcomes[0].column(name) == pytest.approx(patched_run.column(name), rel=1e-4)
    before, after = weights_at(0, outcomes), weights_at(4, outcomes)
    assert "decoder.layers.3.mlp.gain" in after
    for name in before:
        frozen = name.startswith(("embedding", "decoder.layers.0", "decoder.layers.1"))
        assert torch.equal(before[name], after[name]) == frozen, name


@pytest.mark.slow
def test_numeric_checks_report_whole_model_figures(workspace):
    untied = {"model.tie_embeddings": False, "train.train_iters": 1}
    checks = {"numeric_checks": {"num_zeros": True, "params_norm": True}}
    outcomes = workspace.fit(untied, checks, layout=TP2, hooks=[Weights(), EditBatch()])
    (line,) = outcomes[0].metrics
    weights = torch.cat([each.flatten() for each in weights_at(1, outcomes).values()])
    assert line["params_norm"] == pytest.approx(float(weights.double().norm()), rel=1e-6)
    # The last position has a loss, so every token of the batch, and no other, has a gradient.
    used = {token for *_, rows in outcomes[0].seen for row in rows for token in row}
    assert line["num_zeros"] == (257 - len(used)) * 32
    assert not {"num_zeros", "params_norm"} & workspace.fit(untied)[0].metrics[0].keys()


class DriftOnOneRank(Hook):
    def on_weights_updated(self, event):
        if event.run.ranks.rank == 1:
            for weight in event.run.parameters("embedding.*").values():
                weight.data[5, 5] += 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("layout", [DP2, PP2])
def test_the_replica_hash_names_a_weight_that_drifted(workspace, layout):
    with pytest.raises(
        (RankError, HookError), match=r"word_embeddings\.weight differs between ranks 0 and 1"
    ):
        workspace.fit(
            {"numeric_checks.replica_hash_every": 2}, layout=layout, hooks=[DriftOnOneRank()]
        )
