"""Each kernel against its plain formula in fp64, forward and backward, and the check itself."""

import functools
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torch.nn.functional as F
from support import needs_compiler

from megatron_bridge.engine.kernels import attention, checks, compiled, eager
from megatron_bridge.engine.kernels.blockwise import Scores
from megatron_bridge.engine.kernels.checks import (
    Case,
    Heads,
    available_attention_kernels,
    check,
    relative_error,
)

pytestmark = pytest.mark.engine

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
PARTS = {
    "loss": checks.loss_case,
    "norm": checks.norm_case,
    "swiglu": checks.swiglu_case,
    "rotation": checks.rotation_case,
    "experts": checks.experts_case,
}
TABLE = eager.rotary_table(torch.arange(18).view(3, 6), torch.linspace(1, 0.1, 4), torch.float32)
ONLY_COMPILED = {
    "layer norm": checks.norm_case("compiled", has_bias=True),
    "norm without a branch": Case(
        lambda x, weight: compiled.add_and_norm(x, None, weight, None, 1e-5),
        lambda x, weight: (x, F.rms_norm(x, weight.shape, weight, 1e-5)),
        [(6, 3, 40), (40,)],
    ),
    "rotation alone": Case(
        lambda heads: compiled.rotate(heads, TABLE.to(heads)),
        lambda heads: heads * TABLE[0] + heads.roll(4, -1) * TABLE[1],
        [(6, 3, 2, 8)],
    ),
}
HEADS = [Heads(), Heads(16, False, False), Heads(128, has_fewer_queries=True)]
HEADS += [Heads(16, scores=Scores(0.1, 50)), Heads(16, True, True, True, Scores(None, 50, 2.0))]


def settings(*on_cpu):
    on_cuda = (pytest.param("cuda", each, marks=pytest.mark.gpu) for each in TOLERANCES)
    return pytest.mark.parametrize(("device", "dtype"), [*(("cpu", t) for t in on_cpu), *on_cuda])


@settings(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("part", PARTS)
def test_eager_kernels(part, device, dtype):
    assert relative_error(PARTS[part]("eager"), torch.device(device), dtype) < TOLERANCES[dtype]


@pytest.mark.slow
@needs_compiler
@settings(torch.float32)
@pytest.mark.parametrize("part", [*PARTS, *ONLY_COMPILED])
def test_compiled_kernels(part, device, dtype):
    case = ONLY_COMPILED.get(part) or PARTS[part]("compiled")
    assert relative_error(case, torch.device(device), dtype) < TOLERANCES[dtype]


@pytest.mark.slow
@needs_compiler
def test_the_compiled_loss_takes_logits_in_16_bits():
    error = relative_error(checks.loss_case("compiled"), CPU, torch.bfloat16)
    assert error < 2**-8  # only the gradient is rounded, and only once


@pytest.mark.slow
@needs_compiler
def test_experts_share_a_kernel_whatever_their_rows():
    counters = torch._dynamo.utils.counters["stats"]
    compiled.weighted_swiglu(torch.ones(30, 48), torch.ones(30))
    before = counters["unique_graphs"]
    for rows in 7, 48, 100:
        both, weights = torch.randn(rows, 48), torch.rand(rows)
        expected = eager.weighted_swiglu(both, weights)
        torch.testing.assert_close(compiled.weighted_swiglu(both, weights), expected)
    assert counters["unique_graphs"] == before


@settings(torch.float32)
@pytest.mark.parametrize("heads", HEADS)
def test_every_attention_kernel_at_hand(heads, device, dtype):
    device = torch.device(device)
    whole, packed = available_attention_kernels(heads, device, dtype)
    cases = {name: checks.attention_case(name, heads) for name in whole}
    cases |= {f"packed {name}": checks.packed_attention_case(name, heads) for name in packed}
    results = [check(name, case, device, dtype) for name, case in cases.items()]
    assert [each for each in results if each.status != "ok"] == []
    if device.type == "cuda" and dtype != torch.float32:
        assert ("varlen" in packed) == (torch.cuda.get_device_capability() >= (8, 0))


def by_documents(heads, layout, causal, scale=None, window_size=None, softcap=None):
    """What a library must make of its arguments."""
    query_starts, key_starts, most_queries, most_keys = layout
    assert query_starts.dtype == key_starts.dtype == torch.int32
    counts = query_starts.diff().tolist(), key_starts.diff().tolist()
    assert (most_queries, most_keys) == tuple(map(max, counts))
    left, right = window_size or (-1, 0 if causal else -1)
    assert right == (0 if causal else -1)
    scores = Scores(scale, None if left == -1 else left + 1, softcap or None)
    return attention.attend_packed(heads, counts, causal, 0.0, "sdpa", scores)


def varlen_attn(query, key, value, *layout, window_size, scale, enable_gqa=True):
    assert enable_gqa or query.size(1) == key.size(1)
    return by_documents((query, key, value), layout, window_size[1] == 0, scale, window_size)


def flash_attn_varlen_func(*arguments, causal, deterministic, softmax_scale=None, **options):
    return by_documents(arguments[:3], arguments[3:], causal, softmax_scale, **options)


def dot_product_attention(heads, head_size, num_gqa_groups, qkv_format, softmax_scale):
    def forward(query, key, value, *, attn_mask_type, window_size, **layout):
        assert (query.shape[1:], key.size(1)) == ((heads, head_size), num_gqa_groups)
        assert qkv_format == "thd"
        assert attn_mask_type != "padding_causal" or len(query) == len(key)
        names = "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"
        options = "causal" in attn_mask_type, softmax_scale, window_size
        return by_documents((query, key, value), map(layout.get, names), *options).flatten(1)

    return forward


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("name", attention.PACKED)
def test_each_library_is_told_the_documents(name, heads, monkeypatch):
    """With stand-ins, since the libraries need a GPU."""
    engine = SimpleNamespace(
        DotProductAttention=dot_product_attention, autocast=lambda enabled: nullcontext()
    )
    flash3 = SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash3)
    monkeypatch.setattr(
        attention, "_te_attention_module", attention._te_attention_module.__wrapped__
    )
    with_torchs_signature = create_autospec(attention.varlen_attn, side_effect=varlen_attn)
    monkeypatch.setattr(attention, "varlen_attn", with_torchs_signature)
    assert relative_error(checks.packed_attention_case(name, heads), CPU, torch.float32) < 1e-6


def refusing(x):
    raise RuntimeError("no kernel image is available\nand pages more")


@pytest.mark.parametrize(
    ("kernel", "detail"),
    [
        (lambda x: 2.5 * x, "differs from its formula by 0.25"),
        (lambda x: x + x.detach(), "differs from its formula by 0.5"),
        (lambda x: x * torch.nan, "differs from its formula by nan"),
        (refusing, "RuntimeError: no kernel image is available"),
    ],
    ids=["forward", "backward", "nan", "raises"],
)
def test_a_wrong_kernel_fails_its_check_and_draws_nothing(kernel, detail):
    before = torch.get_rng_state()
    case = Case(kernel, functools.partial(torch.mul, other=2), [(5,)])
    assert check("double", case, CPU, torch.bfloat16) == ("double", "failed", detail)
    assert torch.equal(torch.get_rng_state(), before)
