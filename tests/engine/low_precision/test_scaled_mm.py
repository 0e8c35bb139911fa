"""FP8 by `torch._scaled_mm`, against the emulated products."""

import math

import pytest
import torch
import torch.nn.functional as F

from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.low_precision import torch_backend
from megatron_bridge.engine.low_precision.emulated import EmulatedMatmul
from megatron_bridge.engine.low_precision.formats import OPERANDS, Format
from megatron_bridge.engine.low_precision.torch_backend import ScaledMatmul

pytestmark = pytest.mark.engine


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if reason := torch_backend.why_unavailable(found := torch.device(request.param)):
        pytest.skip(reason)
    return found


def formats_of(fp8="hybrid"):
    precision = Precision(fp8=fp8, backend="torch")
    return {operand: Format.of("current", operand, precision) for operand in OPERANDS}


def operands(rows, columns, outputs, dtype, device):
    generator = torch.Generator().manual_seed(rows)
    shapes = [(rows, 1, columns), (outputs, columns), (rows, 1, outputs)]
    return [
        (torch.randn(shape, generator=generator) * size).to(device, dtype)
        for shape, size in zip(shapes, [3.0, 0.02, 0.1], strict=True)
    ]


def three_products(multiply, inputs, weight, gradient):
    output = multiply(inputs.requires_grad_(), weight.requires_grad_())
    return [
        each.float() for each in (output, *torch.autograd.grad(output, (inputs, weight), gradient))
    ]


def distances(product, formats, given):
    """For each product: from the emulated one to this, and to the unquantised one."""
    ways = product.multiply, EmulatedMatmul(formats).multiply, F.linear
    return [
        ((found - emulated).norm().item(), (exact - emulated).norm().item())
        for found, emulated, exact in zip(*(three_products(w, *given) for w in ways), strict=True)
    ]


@pytest.fixture(autouse=True)
def _cublas_rules(monkeypatch):
    """A CPU takes any layout and size."""
    multiply = torch._scaled_mm

    def strictly(left, right, *scales, **options):
        assert left.is_contiguous()
        assert right.T.is_contiguous()
        assert right.size(0) % 16 == right.size(1) % 16 == 0
        assert torch.float8_e4m3fn in (left.dtype, right.dtype)
        assert [(each.numel(), each.dtype) for each in scales] == [(1, torch.float32)] * 2
        return multiply(left, right, *scales, **options)

    monkeypatch.setattr(torch, "_scaled_mm", strictly)


@pytest.mark.parametrize("sizes", [(64, 128, 96), (37, 50, 21), (1, 32, 48)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", ["hybrid", "e4m3"])
def test_each_product_is_ten_times_closer_to_the_emulated_than_the_unquantised_is(
    fp8, dtype, sizes, device
):
    formats, given = formats_of(fp8), operands(*sizes, dtype, device)
    for ours, unquantised in distances(ScaledMatmul(formats), formats, given):
        assert 10 * ours < unquantised


def test_compiled_casts_are_the_plain_ones_and_serve_any_number_of_rows(device):
    plain = ScaledMatmul(formats_of())
    fused = ScaledMatmul(formats_of(), is_compiled=True, rows_vary=True)
    for rows in 40, 3, 200:
        matrix = operands(rows, 64, 1, torch.bfloat16, device)[0][:, 0]
        with torch.compiler.set_stance("default" if rows == 40 else "fail_on_recompile"):
            found = fused.cast("input", matrix, by_rows=True, by_columns=True)
        expected = plain.cast("input", matrix, by_rows=True, by_columns=True)
        assert found.columns.is_contiguous()
        assert torch.equal(found.rows.float(), expected.rows.float())
        assert torch.equal(found.columns.float(), expected.columns.float())
        torch.testing.assert_close(found.inverse_scale, expected.inverse_scale, rtol=1e-6, atol=0)


def test_zeros_stay_zeros_and_an_overflow_stays_visible(device):
    inputs, weight, gradient = operands(5, 16, 16, torch.float32, device)
    multiply = ScaledMatmul(formats_of()).multiply
    assert not any(p.any() for p in three_products(multiply, inputs * 0, weight, gradient * 0))
    for bad in math.inf, math.nan:
        gradient[2, 0, 3] = bad
        _, of_inputs, of_weight = three_products(multiply, inputs, weight, gradient)
        assert not of_inputs.isfinite().all()
        assert not of_weight.isfinite().all()


def test_a_padded_output_can_be_edited_in_place(device):
    inputs, weight, _ = operands(5, 16, 16, torch.float32, device)
    ScaledMatmul(formats_of()).multiply(inputs, weight.requires_grad_()).mul_(0).sum().backward()
    assert not weight.grad.any()


def test_the_check_passes_and_finds_a_wrong_product(device, monkeypatch):
    torch_backend.check(device)
    multiply = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: multiply(*a, **k) * 1.05)
    with pytest.raises(RuntimeError, match="the output differs from its plain formula by"):
        torch_backend.check(device)


def test_a_gpu_without_fp8_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(RuntimeError, match=r"needs compute capability 8\.9, and the GPU has 8\.0"):
        torch_backend.check(torch.device("cuda"))
