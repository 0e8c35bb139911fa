"""Each fast path against its plain formula in fp64, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from megatron_bridge.engine.kernels import eager, gradient_buffers
from megatron_bridge.engine.kernels import linear as products

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
POSITIONS = torch.tensor([[0, 1, 2, 0, 1], [7, 8, 9, 10, 11], [0, 0, 1, 2, 3]])
FREQUENCIES = 100 ** -torch.linspace(0, 1, 4)


def plain_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def plain_swiglu(both):
    gate, values = both.chunk(2, -1)
    return gate * gate.sigmoid() * values


def plain_rotation(heads):
    angles = (POSITIONS.T[:, :, None, None] * FREQUENCIES).to(heads)
    turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def rotation(heads):
    where = heads.device
    table = eager.rotary_table(POSITIONS.to(where), FREQUENCIES.to(where), heads.dtype)
    return eager.rotate(heads, table)


CASES = {
    "norm": (lambda x, w: eager.rms_norm(x, w, 1e-5), plain_norm, [(5, 3, 2, 8), (8,)]),
    "swiglu": (eager.swiglu, plain_swiglu, [(5, 3, 22)]),
    "rotation": (rotation, plain_rotation, [(5, 3, 2, 8)]),
    "widening": (products.linear, F.linear, [(5, 3, 8), (24, 8), (24,)]),
    "narrowing": (lambda x, w: products.linear(x, w, None), F.linear, [(5, 3, 24), (8, 24)]),
    "embedding": (
        lambda w: products.embedding(POSITIONS.to(w.device), w),
        lambda w: w[POSITIONS],
        [(12, 8)],
    ),
    "recomputed norm": (
        lambda x, g, w: products.linear(eager.rms_norm(x, g, 1e-5), w, None),
        lambda x, g, w: plain_norm(x, g) @ w.T,
        [(5, 3, 8), (8,), (24, 8)],
    ),
    "recomputed swiglu": (
        lambda x, w: products.linear(eager.swiglu(x), w, None),
        lambda x, w: plain_swiglu(x) @ w.T,
        [(5, 3, 22), (8, 11)],
    ),
    "edited before use": (
        lambda x, w: products.linear(eager.swiglu(x).mul_(3), w, None),
        lambda x, w: 3 * plain_swiglu(x) @ w.T,
        [(5, 3, 22), (8, 11)],
    ),
}


@pytest.fixture(autouse=True, params=[False, True], ids=["torch.mm", "oneDNN"])
def _either_library(request, monkeypatch):
    monkeypatch.setattr(products, "_IS_AMD", request.param)
    monkeypatch.setattr(products, "_SMALLEST_FOR_ONEDNN", 1)
    monkeypatch.setattr(products, "_BLOCK", 5)
    torch.manual_seed(0)


def assert_near(got, wanted, dtype):
    error = (got.double().cpu() - wanted).norm() / wanted.norm()
    assert error < (1e-6 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, dtype, device):
    fast, plain, shapes = CASES[case]
    inputs = [(torch.randn(shape) + 0.5).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double().cpu().requires_grad_() for each in inputs]
    result, expected = fast(*inputs), plain(*exact)
    upstream = (torch.randn(expected.shape) + 0.5).to(dtype)
    result.backward(upstream.to(device))
    expected.backward(upstream.double())
    assert_near(result, expected, dtype)
    for ours, theirs in zip(inputs, exact, strict=True):
        assert_near(ours.grad, theirs.grad, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_also_used", [False, True])
def test_gradients_go_into_the_buffer_once(is_also_used, dtype, device):
    def loss(weight, linear, embedding):
        hidden = linear(embedding(POSITIONS.to(weight.device), weight), weight, None)
        return hidden.sum() + (weight.square().sum() if is_also_used else 0)

    weight = torch.nn.Parameter(torch.rand(12, 8).to(device, dtype))
    exact = weight.detach().double().cpu().requires_grad_()
    loss(exact, F.linear, F.embedding).backward()
    weight.main_grad = torch.zeros(12, 8, device=device)
    (node,) = gradient_buffers.accumulate_in_place([weight])

    def as_ddp_does(*_):
        assert weight.grad is not None
        if not weight.grad_added_to_main_grad:
            weight.main_grad += weight.grad
        weight.grad = None

    node.register_hook(as_ddp_does)
    (asked,) = torch.autograd.grad(loss(weight, products.linear, products.embedding), weight)
    assert_near(asked, exact.grad, dtype)
    assert not weight.main_grad.any()
    for _ in range(2):
        loss(weight, products.linear, products.embedding).backward()
    assert weight.grad_added_to_main_grad != is_also_used
    assert_near(weight.main_grad, 2 * exact.grad, dtype)
    weight.register_hook(lambda gradient: -2 * gradient)
    loss(weight, products.linear, products.embedding).backward()
    assert weight.main_grad.norm() < 0.02 * exact.grad.norm()


def test_a_wide_layers_gradient_is_added_in_blocks():
    total, of_outputs, inputs = torch.ones(23, 4), torch.randn(7, 23), torch.randn(7, 4)
    products.add_weight_gradient(total, of_outputs, inputs)
    assert_near(total, 1 + of_outputs.double().T @ inputs.double(), torch.float32)


def test_inference_mode_and_autocast_work_as_on_torchs_own():
    both, weight = torch.randn(5, 3, 22), torch.randn(8, 11, requires_grad=True)
    expected = plain_swiglu(both.double()) @ weight.double().T
    with torch.inference_mode():
        assert_near(products.linear(eager.swiglu(both), weight, None), expected, torch.float32)
    with torch.autocast("cpu"):
        result = products.linear(eager.swiglu(both), weight, None)
    result.sum().backward()
    assert_near(weight.grad[0], plain_swiglu(both.double()).sum((0, 1)), torch.bfloat16)


def test_what_can_be_made_again_is_not_kept():
    both, weight = torch.randn(5, 3, 22, requires_grad=True), torch.ones(8, 11, requires_grad=True)
    kept = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.data_ptr()), lambda _: None):
        products.linear(eager.swiglu(both), weight, None)
    assert kept == {both.data_ptr()}
