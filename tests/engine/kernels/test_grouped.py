"""Routes, and the view that takes in all experts' weights or gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_bridge.engine.kernels import gradient_buffers, grouped

pytestmark = pytest.mark.engine


@given(st.integers(1, 40), st.integers(1, 9), st.data())
def test_routes_sort_the_choices_and_lead_back(tokens, experts, data):
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    scores = torch.rand(tokens, experts, generator=generator)
    chosen = scores.topk(data.draw(st.integers(1, experts))).indices
    routes = grouped.find_routes(chosen, experts)
    visits = list(
        zip(chosen.flatten()[routes.choices].tolist(), routes.tokens.tolist(), strict=True)
    )
    assert visits == sorted((e, t) for t, row in enumerate(chosen.tolist()) for e in row)
    assert routes.counts.tolist() == chosen.flatten().bincount(minlength=experts).tolist()
    assert routes.choices[routes.rows.flatten()].tolist() == list(range(chosen.numel()))


def matrices_at(starts, storage):
    return [storage[start : start + 32].view(8, 4) for start in starts]


@pytest.mark.parametrize(
    ("starts", "is_even"),
    [
        ([0], True),
        ([4, 36, 68], True),
        ([0, 80, 160], True),
        ([0, 32, 96], False),
        ([64, 32, 0], False),
        ([0, 0, 0], False),
        ([0, 33, 66], False),
        ([1, 33, 65], False),
    ],
)
def test_only_even_steps_forwards_make_a_view(starts, is_even):
    matrices = matrices_at(starts, torch.arange(200.0))
    view = grouped.stacked_view(matrices)
    assert (view is not None) == is_even
    assert view is None or torch.equal(view, torch.stack(matrices))
    assert grouped.stacked_view([torch.zeros(8, 4), torch.zeros(8, 4)]) is None


@pytest.mark.parametrize("starts", [[0, 48, 96], [0, 32, 96]], ids=["even", "padded"])
@pytest.mark.parametrize("frozen", [None, 1])
def test_gradients_are_added_to_the_buffers_or_handed_over(starts, frozen):
    torch.manual_seed(0)
    values, totals = torch.randn(128), torch.ones(128)
    weights = [torch.nn.Parameter(each) for each in matrices_at(starts, values)]
    for number, (weight, total) in enumerate(
        zip(weights, matrices_at(starts, totals), strict=True)
    ):
        weight.requires_grad_(number != frozen).main_grad = total
    _nodes = gradient_buffers.accumulate_in_place(weights)
    rows, upstream, counts = torch.randn(9, 4), torch.randn(9, 8), [5, 4, 0]
    ends = torch.tensor(counts).cumsum(0).int()
    grouped.grouped_linear(rows, ends, weights).backward(upstream)
    for weight, g, x in zip(weights, upstream.split(counts), rows.split(counts), strict=True):
        if weight.requires_grad:
            assert weight.grad_added_to_main_grad == (frozen is None)
            torch.testing.assert_close(weight.main_grad - 1 + weight.grad, g.T @ x)
    assert (totals != 1).sum() == (64 if frozen is None else 0)
