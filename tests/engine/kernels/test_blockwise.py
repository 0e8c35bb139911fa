"""Windows and soft-capping against their formulas, and the work that a window saves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Probe
from torch.profiler import profile

from megatron_bridge.engine.kernels import attention, blockwise, checks
from megatron_bridge.engine.kernels.blockwise import Scores


@given(st.data(), st.integers(1, 40), st.sampled_from([None, 0.7]), st.booleans())
def test_any_window_and_cap_equal_the_formula(data, keys, softcap, causal):
    queries = data.draw(st.integers(1, keys))
    window = data.draw(st.none() | st.integers(1, 45)) if causal else None
    scores = Scores(0.4, window, softcap)

    def kernel(*heads):
        return attention.attend(*(each[:, None] for each in heads), causal, 0.0, "sdpa", scores)[
            :, 0
        ]

    def formula(*heads):
        return checks._attention(*heads, causal, scores)

    case = checks.Case(kernel, formula, [(queries, 4, 4), (keys, 2, 4), (keys, 2, 4)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "_SMALLEST_BLOCK", 3)
        patch.setattr(blockwise, "_SOFT_CAPPED_BLOCK", 7)
        generator = torch.Generator().manual_seed(keys)
        heads = [torch.randn(s, generator=generator).double().requires_grad_() for s in case.shapes]
        got, wanted = case.kernel(*heads), case.formula(*heads)
        torch.testing.assert_close(got, wanted)
        gradients = (torch.autograd.grad(each.square().sum(), heads) for each in (got, wanted))
        torch.testing.assert_close(*gradients)


def test_the_scores_that_a_window_computes_grow_with_the_length_not_its_square():
    def scores_computed(length):
        query = torch.randn(length, 1, 2, 4, requires_grad=True)
        with profile(record_shapes=True) as profiler:
            attention.attend(
                query, query, query, True, 0.0, "sdpa", Scores(window=256)
            ).sum().backward()
        calls = [(event.name, event.input_shapes) for event in profiler.events()]
        assert not any(name == "aten::slice_backward" for name, _ in calls)
        shapes = [shapes for name, shapes in calls if name == "aten::scaled_dot_product_attention"]
        return sum(query[2] * key[2] for query, key, *_ in shapes)

    for length in 1024, 4096:
        assert 0.5 * 256 * length < scores_computed(length) <= 1.5 * 256 * length


def test_every_loss_term_sees_the_soft_capped_logits(workspace):
    class FromLogits(Probe):
        def on_loss_computed(self, event):
            logits, labels = event.logits(), event.batch.labels
            smoothed = torch.nn.functional.cross_entropy(logits.mT, labels, label_smoothing=0.2)
            expected = smoothed + 0.1 * logits.logsumexp(-1).square().mean()
            hidden = event._predictions._hidden
            gradients = (
                torch.autograd.grad(each, hidden, retain_graph=True)
                for each in (event.token_losses.mean(), expected)
            )
            torch.testing.assert_close(*gradients)
            self._seen.append((float(logits.detach().abs().max()), expected.item()))

    terms = {"cross_entropy": {"label_smoothing": 0.2}, "z_loss": {"weight": 0.1}}
    model = {"model.final_logit_softcapping": 1.5, "model.init_method_std": 0.5}
    one_batch = {"train.train_iters": 1, "train.micro_batch_size": 8, "loss.terms": terms}
    (run,) = workspace.fit(model, one_batch, {"model.tie_embeddings": False}, hooks=[FromLogits()])
    ((largest, expected),) = run.seen
    assert 1.4 < largest <= 1.5
    assert run.column("loss") == pytest.approx([expected], rel=1e-5)
