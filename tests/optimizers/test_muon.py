"""Our Muon against torch's, and against its formula."""

import pytest
import torch

from megatron_bridge.optimizers import Muon

SHAPES = [(16, 48), (48, 16), (16, 48), (32, 32), (32, 32), (1, 8)]


def updates_of(kind, **options):
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator) for shape in SHAPES]
    weights = [torch.nn.Parameter(each.clone()) for each in start]
    optimizer = kind(weights, lr=0.01, weight_decay=0.5, **options)
    for _ in range(5):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator)
        optimizer.step()
    return [weight.detach() - each for weight, each in zip(weights, start, strict=True)]


@pytest.mark.engine
@pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.5, "ns_steps": 3},
    ],
)
def test_it_matches_torchs_muon(options, monkeypatch):
    """In bf16 to that type's rounding, and closely once both iterate in fp32."""
    for dtype, tolerance in ("bf16", 2e-2), ("fp32", 1e-5):
        if dtype == "fp32":
            monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        ours, theirs = (
            updates_of(Muon, ns_dtype=dtype, **options),
            updates_of(torch.optim.Muon, **options),
        )
        for found, expected in zip(ours, theirs, strict=True):
            assert (found - expected).norm() <= tolerance * expected.norm()


def test_matrices_of_one_shape_or_its_transpose_share_a_batch():
    batches = []

    class Watched(Muon):
        def orthogonalize(self, matrices, group):
            batches.append(tuple(matrices.shape))
            return super().orthogonalize(matrices, group)

    updates_of(Watched)
    assert batches == [(3, 16, 48), (2, 32, 32), (1, 1, 8)] * 5


def test_an_update_is_about_as_large_as_adamws_and_a_zero_gradient_gives_none():
    weights = [torch.nn.Parameter(torch.zeros(64, 256)) for _ in range(2)]
    weights[0].grad, weights[1].grad = torch.randn(64, 256), torch.zeros(64, 256)
    Muon(weights, lr=1.0).step()
    assert 0.15 < weights[0].square().mean().sqrt() < 0.22
    assert not weights[1].any()
