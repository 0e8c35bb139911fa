"""The speed benchmark measures what it says, and its counts are within their targets."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from jobs import ROOT
from support import needs_compiler

ROWS, VOCABULARY = 112, 4288
ON_A_CPU = SimpleNamespace(device="cpu", set=[])

# The lines of Inductor's output that touch memory, for a loss and for its gradient.
TRITON = """
statistics = async_compile.triton('statistics', '''
@triton.jit
def triton_red_0(in_out_ptr0, in_ptr0, in_ptr1, xnumel, r0_numel, XBLOCK : tl.constexpr):
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        tmp0 = tl.load(in_ptr0 + (r0_1 + 4288*x0), r0_mask & xmask, other=0.0).to(tl.float32)
    for r0_offset in tl.range(0, r0_numel, R0_BLOCK):
        tmp5 = tl.load(in_ptr0 + (r0_1 + 4288*x0), r0_mask & xmask, other=0.0).to(tl.float32)
    tmp14 = tl.load(in_ptr1 + (x0), xmask)
    tmp16 = tl.load(in_ptr0 + (tmp14 + 4288*x0), xmask).to(tl.float32)
    tl.store(in_out_ptr0 + (x0), tmp13, xmask)
''', device_str='cuda')

gradient = async_compile.triton('gradient', '''
@triton.jit
def triton_poi_0(in_ptr0, in_ptr1, out_ptr0, ks0, xnumel, XBLOCK : tl.constexpr):
    tmp0 = tl.load(in_ptr0 + (x2), xmask, eviction_policy='evict_last').to(tl.float32)
    tmp2 = tl.load(in_ptr1 + (x1), xmask, eviction_policy='evict_last')
    tl.store(out_ptr0 + (x2), tmp11, xmask)
''', device_str='cuda')
"""


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    return __import__("counts")


@pytest.fixture
def logits():
    return torch.randn(ROWS, VOCABULARY).bfloat16()


def speed(*arguments):
    command = [sys.executable, ROOT / "benchmarks/speed", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def rows_of(finished):
    return {line[:20].strip(): line[20:] for line in finished.stdout.splitlines()}


def test_eager_operators_count_what_they_read_and_write(counts, logits):
    with counts.Tally() as tally:
        values = logits.float()
        values.sub_(values.amax(1)[:, None])
        values.gather(1, torch.zeros(ROWS, 1, dtype=torch.long))
        values.T @ torch.ones(ROWS, counts.HIDDEN)
    counted = {name: each / logits.numel() for name, each in tally.bytes.items()}
    assert counted == {"_to_copy": 2 + 4, "amax": 4, "sub_": 4 + 4}


def test_each_loop_of_a_triton_kernel_counts_again(counts, logits):
    kernels, per_row = counts.kernels_in(TRITON), torch.zeros(ROWS)
    arguments = per_row, logits, per_row.long(), ROWS, VOCABULARY
    assert counts.logit_bytes(kernels["statistics"], arguments) == (2 + 2) * logits.numel()
    arguments = logits, per_row, logits.float(), VOCABULARY, logits.numel()
    assert counts.logit_bytes(kernels["gradient"], arguments) == (2 + 4) * logits.numel()


@pytest.mark.slow
@needs_compiler
def test_each_loop_of_a_cpp_kernel_counts_again(counts, logits):
    @torch.compile(dynamic=True)  # which gives each vectorised loop a tail
    def centre(logits, labels):
        values = logits.float()
        return values - values.amax(1, keepdim=True), values.gather(1, labels)

    labels, tally = torch.zeros(ROWS, 1, dtype=torch.long), counts.Tally()
    centre(logits, labels)
    with tally.watching_kernels(), tally:
        centre(logits, labels)
    ((name, counted),) = tally.bytes.items()
    assert name.startswith("cpp_")
    assert counted == (2 + 2 + 4) * logits.numel()


@pytest.mark.slow
@needs_compiler
def test_the_compiled_loss_moves_at_most_ten_bytes_a_logit(counts):
    for overrides in counts.LOSSES.values():
        parts = counts.bytes_a_logit(ON_A_CPU, ["kernels=compiled", *overrides])
        assert 2 + 2 <= sum(parts.values()) <= 10, parts


@pytest.mark.slow
def test_64_experts_take_as_many_operators_as_4(counts):
    assert counts.operators(ON_A_CPU, 64) == pytest.approx(counts.operators(ON_A_CPU, 4), rel=0.2)


def test_mfu_counts_the_chosen_experts_and_half_of_attention(counts):
    workload = __import__("workloads").WORKLOADS["olmoe"]
    layer = 4 * 2048 * 2048 + 8 * 3 * 2048 * 1024
    attention = 3 * 2 * 2 * 2048 * 4096 // 2
    assert workload.flops_per_token == 6 * (4 * layer + 2048 * 50304) + 4 * attention


@pytest.mark.slow
def test_a_peer_trains_the_same_moe_and_others_are_told_apart():
    finished = speed(
        "moe", "--tiny", "--peers", "liger", "transformers", "--variant", "optimizer.lr=0.1"
    )
    rows = rows_of(finished)
    assert rows["liger"].startswith("not run: ")
    assert rows["optimizer.lr=0.1"].startswith("failed: it computes something else")
    assert float(rows["transformers"].split()[-1]) < 1e-5
    assert finished.returncode == 1
