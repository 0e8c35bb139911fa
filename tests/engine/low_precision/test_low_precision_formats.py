"""Emulated rounding and products, against torch's casts and formulas that loop over the blocks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.low_precision.emulated import EmulatedMatmul
from megatron_bridge.engine.low_precision.formats import (
    E4M3,
    E5M2,
    OPERANDS,
    Format,
    hadamard_transform,
    to_e2m1,
    to_fp8,
)

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
SCHEMES = ["delayed", "current", "block", "mx", "nvfp4"]
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


def nearest_e2m1(value):
    place = min(range(8), key=lambda n: (abs(E2M1[n] - min(abs(value), 6.0)), n % 2))
    return math.copysign(E2M1[place], value)


def plainly_rounded(matrix, scheme, operand, fp8):
    height, width = {
        "block": (128, 128) if operand == "weight" else (1, 128),
        "mx": (1, 32),
        "nvfp4": (16, 16) if operand == "weight" else (1, 16),
    }.get(scheme, matrix.shape)
    dtype = E5M2 if (fp8, operand) == ("hybrid", "gradient") else E4M3
    largest, rounded = torch.tensor(torch.finfo(dtype).max), matrix.clone()
    whole = torch.tensor(6 * 448.0) / matrix.abs().max()
    for block in (each for rows in rounded.split(height) for each in rows.split(width, 1)):
        amax = block.abs().max()
        if scheme == "nvfp4":
            scale = whole / (amax * (whole / 6)).to(E4M3).float()
            block.copy_((block * scale).apply_(nearest_e2m1) / scale)
        else:
            scale = largest / amax
            if scheme in ("block", "mx"):
                scale = 2.0 ** math.floor(math.log2(scale))
            block.copy_((block * scale).to(dtype).float() / scale)
    return rounded


def plainly_spread(matrix):
    hadamard = torch.ones(1, 1)
    for _ in range(4):
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    signs = torch.tensor([1.0, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    return (matrix.reshape(-1, 16) @ (signs.diag() @ hadamard / 4)).view(matrix.shape)


def uneven(*shape, seed=0):
    """Magnitudes so far apart that it shows which values share a scale."""
    generator = torch.Generator().manual_seed(seed)
    normal, exponents = torch.randn(2, *shape, generator=generator)
    return normal * exponents.mul(1.5).exp()


def product_of(scheme, fp8="hybrid"):
    return EmulatedMatmul({o: Format.of(scheme, o, Precision(fp8=fp8)) for o in OPERANDS})


def multiply(product, inputs, weight, bias=None):
    alone = {"allreduce_dgrad": False, "sequence_parallel": False, "tp_group": None}
    return product(inputs, weight, bias, **alone)


@given(st.lists(FLOATS | st.floats(-500, 500, width=32), min_size=1), st.sampled_from([E4M3, E5M2]))
def test_fp8_is_torchs_cast_and_saturates(numbers, dtype):
    values, largest = torch.tensor(numbers), torch.finfo(dtype).max
    expected = values.to(dtype).float().where(values.abs() <= largest, values.sign() * largest)
    assert torch.equal(to_fp8(values, dtype), expected)
    at_scale_one = Format(dtype, None).round(values[None], torch.tensor(1.0))
    assert torch.equal(at_scale_one.values[0], expected)


@given(st.lists(FLOATS | st.floats(-7, 7, width=32)))
def test_fp4_is_the_nearest_of_its_grid_with_ties_to_even(numbers):
    numbers = numbers + [n / 4 for n in range(-28, 29)]
    assert to_e2m1(torch.tensor(numbers)).tolist() == [nearest_e2m1(n) for n in numbers]


@pytest.mark.parametrize(
    ("value", "neighbours"), [(0.1, [0, 0.5]), (-2.7, [-3, -2]), (4.5, [4, 6]), (6.0, [6])]
)
def test_stochastic_rounding_takes_a_neighbour_without_bias(value, neighbours):
    rounded = to_e2m1(torch.full((100_000,), value), torch.Generator().manual_seed(0))
    assert rounded.unique().tolist() == neighbours
    assert rounded.mean().item() == pytest.approx(value, abs=0.01)


@given(
    st.sampled_from(SCHEMES),
    st.sampled_from(OPERANDS),
    st.sampled_from(["e4m3", "hybrid"]),
    st.integers(1, 20) | st.just(130),
    st.integers(1, 140),
    st.integers(-60, 60),
)
def test_each_block_has_its_own_scale(scheme, operand, fp8, rows, columns, exponent):
    matrix = uneven(rows, columns, seed=columns) * 2.0**exponent
    rounded = Format.of(scheme, operand, Precision(fp8=fp8)).round(matrix).values
    assert torch.equal(rounded, plainly_rounded(matrix, scheme, operand, fp8))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_stay_zeros_and_an_overflow_stays_visible(scheme):
    kind, matrix = product_of(scheme).formats["gradient"], torch.zeros(2, 40)
    scale = torch.tensor(4.0) if scheme == "delayed" else None
    assert not kind.round(matrix, scale).values.any()
    assert kind.round(matrix + 1e-44, scale).values.isfinite().all()
    for bad in math.inf, math.nan:
        matrix[1, 3] = bad
        assert kind.round(matrix, scale).values[1, 3].isnan()


@pytest.mark.parametrize("fp8", ["e4m3", "hybrid"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_three_products_follow_the_formula(scheme, fp8):
    def rounded(matrix, operand):
        return plainly_rounded(matrix.detach(), scheme, operand, fp8)

    inputs, weight, bias = (
        uneven(*shape).requires_grad_() for shape in [(72, 2, 136), (130, 136), (130,)]
    )
    x, g = inputs.flatten(0, 1), uneven(144, 130, seed=1)
    output = multiply(product_of(scheme, fp8), inputs, weight, bias)
    output.backward(g.view(output.shape))
    mix = plainly_spread if scheme == "nvfp4" else torch.clone
    expected = [
        rounded(x, "input") @ rounded(weight, "weight").T + bias,
        rounded(g, "gradient") @ rounded(weight.T, "weight").T,
        rounded(mix(g.T), "gradient") @ rounded(mix(x.T), "input").T,
        g.sum(0),
    ]
    for found, wanted in zip([output, inputs.grad, weight.grad, bias.grad], expected, strict=True):
        assert (found.view(wanted.shape) - wanted).norm() < 1e-6 * wanted.norm()


def test_spreading_changes_no_product():
    left, right = uneven(3, 21), uneven(5, 21)
    torch.testing.assert_close(
        hadamard_transform(left) @ hadamard_transform(right).T, left @ right.T, atol=1e-3, rtol=0
    )


def test_a_delayed_scale_clips_what_has_outgrown_it_and_takes_note():
    product = product_of("delayed")
    product.scales, product.seen = torch.tensor([448.0, 1.0, 1.0]), torch.zeros(3)
    output = multiply(product, torch.tensor([[0.5, -3.0]]), torch.eye(2))
    assert output.tolist() == [[0.5, -1.0]]
    assert product.seen.tolist() == [3.0, 1.0, 0.0]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_expert_without_tokens_gets_a_gradient_of_zeros(scheme):
    weight = uneven(8, 4).bfloat16().requires_grad_()
    output = multiply(product_of(scheme), weight.new_empty(0, 4), weight)
    output.sum().backward()
    assert output.shape == (0, 8)
    assert torch.equal(weight.grad, torch.zeros_like(weight))
