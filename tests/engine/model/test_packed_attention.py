"""A packed row trains as its documents would, each on its own."""

import re

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from reference_models import HEADS, Tape, gpt2, llama
from support import PP2, PP2_VPP2, TP2, Probe
from torch.profiler import profile

from megatron_bridge import Hook, InputError
from megatron_bridge.engine.model.layers.core_attention import FusedAttention

pytestmark = pytest.mark.engine

ROWS = ([5, 11], [16], [1, 7, 1, 7], [4, 4, 8], [15, 1], [2, 3, 11], [8, 8])


def pack(batch):
    """Every microbatch differs, so that one in flight cannot pass for another."""
    rows = [ROWS[sample % len(ROWS)] for sample in batch.sample_ids.tolist()]
    width = max(map(len, rows))
    batch["document_lengths"] = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    # Rotary attention sees only distances: without gaps, it could ignore these unnoticed.
    positions = [[i * (2 if n <= 8 else 1) for n in row for i in range(n)] for row in rows]
    batch.position_ids.copy_(torch.tensor(positions))
    return batch


class Packs(Hook):
    def on_train_start(self, event):
        pipeline = event.run.engine.pipeline
        evaluate = pipeline.evaluate
        pipeline.evaluate = lambda batches, *rest: evaluate(map(pack, batches), *rest)

    def on_forward_start(self, event):
        pack(event.batch)


class Losses(Probe):
    def on_loss_ready(self, event):
        self._seen.append((event.batch.clone(), event.token_losses.clone()))

    on_eval_batch_end = on_loss_ready


def settings_of(workspace, family):
    return {
        "model.family": family,
        "model.num_query_groups": 2 if family == "llama" else HEADS,
        "model.tie_embeddings": True,
        "model.init_method_std": 0.2,  # so that attention is far from uniform
        "optimizer.lr": 3e-4,  # Adam turns rounding in a gradient near zero into a share of this
        "train.train_iters": 2,
        "train.global_batch_size": 10,
        "data.valid": workspace.text_of(6),
    }


def one_by_one(model, batch):
    """Each token's loss, from a call of the model for each document."""
    lengths = batch.document_lengths[batch.document_lengths > 0].tolist()
    columns = (batch.tokens, batch.position_ids, batch.labels)
    losses = []
    for tokens, positions, labels in zip(
        *(column.view(1, -1).split(lengths, dim=1) for column in columns), strict=True
    ):
        output = model(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
        losses.append(F.cross_entropy(output.logits[0], labels[0], reduction="none"))
    return torch.cat(losses).view_as(batch.tokens)


@pytest.mark.parametrize(("family", "build"), [("llama", llama), ("gpt", gpt2)])
def test_losses_and_gradients_are_those_of_the_documents_one_by_one(workspace, family, build):
    hooks = [Packs(), tape := Tape(), losses := Losses()]
    workspace.fit(settings_of(workspace, family), {"train.train_iters": 1}, hooks=hooks)
    model, convert = build(tied=True)

    def compare(weights, microbatches):
        model.load_state_dict(convert(weights), strict=False)
        expected = torch.cat([one_by_one(model, batch) for batch, _ in microbatches])
        ours = torch.cat([token_losses for _, token_losses in microbatches])
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)
        return expected

    compare(tape._start, losses.seen[:5]).mean().backward()
    for name, gradient in convert(tape.seen[0]["gradients"]).items():
        expected = model.get_parameter(name).grad
        assert (gradient - expected).norm() <= 1e-4 * expected.norm(), name
    compare(tape._end, losses.seen[5:])  # the evaluation


def assert_same_run(outcome, expected, rel=1e-5):
    for name in ("loss", "grad_norm", "val/loss"):
        assert expected.column(name)
        assert outcome.column(name) == pytest.approx(expected.column(name), rel=rel), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "recomputed"),
    [("llama", TP2, "selective"), ("llama", PP2_VPP2, "full"), ("gpt", PP2, "selective")],
)
def test_layouts_and_recomputation_change_nothing(workspace, family, layout, recomputed):
    settings = settings_of(workspace, family)
    (expected,) = workspace.fit(settings, hooks=[Packs()])
    recomputing = {"model.recompute_granularity": recomputed}
    outcome, _ = workspace.fit(settings, recomputing, layout=layout, hooks=[Packs()])
    assert_same_run(outcome, expected)


class ChangesFirstTokens(Hook):
    def on_forward_start(self, event):
        event.batch.tokens[:, 0] = 0


@pytest.mark.slow
def test_dropout_is_recomputed_exactly_and_keeps_documents_apart(workspace):
    def fit(overrides, *hooks):
        settings = settings_of(workspace, "llama") | {"model.dropout": 0.3}
        return workspace.fit(settings, overrides, hooks=[Packs(), *hooks, Losses()])[0]

    plain, changed = fit({}), fit({}, ChangesFirstTokens())
    for (batch, before), (_, after) in zip(plain.seen[:5], changed.seen[:5], strict=True):
        is_later_document = torch.arange(16) >= batch.document_lengths[:, :1]
        assert torch.equal(before[is_later_document], after[is_later_document])
        assert not torch.equal(before, after)
    for recomputed in ("selective", "full"):
        assert fit({"model.recompute_granularity": recomputed}).history == plain.history


def test_one_document_a_row_is_the_unpacked_run(workspace):
    class OneDocument(Hook):
        def on_forward_start(self, event):
            assert event.batch.document_lengths is None
            event.batch["document_lengths"] = torch.full((2, 1), 16)

    settings = settings_of(workspace, "llama")
    assert_same_run(*workspace.fit(settings, hooks=[OneDocument()]), *workspace.fit(settings))


@pytest.mark.parametrize(
    ("lengths", "complaint"),
    [
        (torch.tensor([[8, 8], [9, 6]]), "row 1 of batch['document_lengths'] is [9, 6], but must"),
        (
            torch.tensor([[17, -1], [8, 8]]),
            "[17, -1], but must be lengths that sum to seq_length, 16",
        ),
        (torch.tensor([16, 16]), "of shape (2, documents)"),
        (torch.full((2, 1), 16.0), "must be an int64 tensor"),
        (torch.full((2, 1), 16, device="meta"), "on the CPU"),
        ([[16], [16]], "must be an int64 tensor"),
    ],
)
def test_a_hooks_wrong_lengths_are_refused(workspace, lengths, complaint):
    class Splits(Hook):
        def on_forward_start(self, event):
            event.batch["document_lengths"] = lengths

    with pytest.raises(
        InputError, match=f"hook splits, in on_forward_start: .*{re.escape(complaint)}"
    ):
        workspace.fit(hooks=[Splits()])


LENGTHS = torch.tensor([[200, 1, 55], [256, 0, 0], [3, 253, 0]])


def core_attention():
    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, attention_dropout=0.0
    )
    return FusedAttention(config, AttnMaskType.causal)


def masked_formula(query, key, value, lengths):
    """On `[tokens, heads, head size]`."""
    document = torch.repeat_interleave(lengths)
    visible = document[:, None] == document
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), dim=1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.size(2) ** 0.5
    weights = scores.where(visible.tril(), -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, value)


def check_against_the_formula(device, dtype, groups, head_size, tolerance):
    generator = torch.Generator().manual_seed(0)
    fused = torch.randn(256, 3, 4 + 2 * groups, head_size, generator=generator).to(dtype)
    upstream = torch.randn(256, 3, 4 * head_size, generator=generator).to(dtype)
    exact, ours = fused.double().requires_grad_(), fused.to(device).requires_grad_()
    end_to_end = exact.transpose(0, 1).flatten(0, 1).split([4, groups, groups], dim=1)
    expected = masked_formula(*end_to_end, LENGTHS.flatten()).reshape(3, 256, -1).transpose(0, 1)
    context = core_attention()(*ours.split([4, groups, groups], dim=2), LENGTHS)
    expected.backward(upstream.double())
    context.backward(upstream.to(device))
    for got, want in [(context, expected), (ours.grad, exact.grad)]:
        assert (got.cpu() - want).norm() <= tolerance * want.norm()


def test_core_attention_equals_the_formula():
    check_against_the_formula("cpu", torch.float32, groups=2, head_size=8, tolerance=1e-5)


def test_the_cost_follows_the_documents():
    query = torch.randn(1024, 1, 2, 4, requires_grad=True)
    with profile(record_shapes=True) as profiler:
        core_attention()(query, query, query, torch.full((1, 32), 32)).sum().backward()
    calls = [(event.name, event.input_shapes) for event in profiler.events()]
    attended = [shapes[0] for name, shapes in calls if name == "aten::scaled_dot_product_attention"]
    assert attended == [[1, 2, 32, 4]] * 32
    assert not any(name == "aten::slice_backward" for name, _ in calls)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rel"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_a_packed_run_on_cuda_matches_the_cpu(workspace, dtype, rel):
    settings = settings_of(workspace, "llama") | {"hooks.mixed_precision": {"dtype": dtype}}
    on_cuda = {"device": "cuda", "model.recompute_granularity": "full"}
    (expected,) = workspace.fit(settings, hooks=[Packs()])
    assert_same_run(*workspace.fit(settings, on_cuda, hooks=[Packs()]), expected, rel)
