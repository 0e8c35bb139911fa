"""Times our trainer against peers, variants and other checkouts, each in its own process.

A CPU's speed drifts, so on a CPU our trainer and each rival alternate steps. A GPU cannot hold
both, so on a GPU they run one after the other.
"""

import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from peers import PEERS
from processes import CHECKOUT, ContenderFailed
from protocol import Job

from megatron_bridge.hooks.metrics.throughput import known_peak_tflops

LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-3}
NORM_TOLERANCE = 2e-2  # on a CPU, torch's norm of a large tensor is itself off by a percent
COLUMNS = {"tokens/s": 10, "ours": 10, "ratio": 8, "peak MiB": 10, "loss off by": 13, "MFU": 8}


def compare(workload, options, pool):
    """Prints each row as soon as it is known. Returns whether all ran with matching results."""
    table = Table(workload, options.device)
    peers = {}
    for name in workload.peers if options.peers is None else options.peers:
        if obstacle := PEERS[name].obstacle(workload, options.device):
            table.note(name, f"not run: {obstacle}")
        else:
            peers[name] = PEERS[name]
    with tempfile.TemporaryDirectory() as folder:
        plain = Job(workload, Path(folder), options.device, not options.no_onednn)
        job = replace(plain, overrides=tuple(options.set))
        rivals = [(Path(each).name, each, plain) for each in options.checkout]
        for overrides in options.variant:
            variant = replace(job, overrides=(*job.overrides, *overrides))
            rivals.append((" ".join(overrides), CHECKOUT, variant))
        rivals += [(name, CHECKOUT, replace(plain, peer=peer)) for name, peer in peers.items()]
        try:
            with closing(pool.start(CHECKOUT)) as ours:
                first = ours.begin(replace(job, shares_weights=bool(peers)))
                race = one_at_a_time if options.one_at_a_time else in_turns
                race(table, pool, ours, first, rivals)
        except ContenderFailed as failure:
            table.fail("ours", failure)
    return table.passed


def in_turns(table, pool, ours, first, rivals):
    all_ours = []
    for name, checkout, job in rivals:
        try:
            with closing(pool.start(checkout)) as rival:
                checked = rival.begin(with_batches(job, first))
                pairs = [(ours.step(), rival.step()) for _ in range(job.workload.turns)]
        except ContenderFailed as failure:
            table.fail(name, failure)
            continue
        mine, theirs = zip(*pairs, strict=True)
        table.rival(name, theirs, mine, checked, first)
        all_ours += mine
    all_ours = all_ours or [ours.step() for _ in range(table.workload.turns)]
    table.ours(all_ours)
    for name, flops in matmul_rates().items():
        print(f"{table.flops(all_ours) / flops:.0%} of {name}: {flops / 1e9:,.0f} GFLOP/s")


def one_at_a_time(table, pool, ours, first, rivals):
    mine = [ours.step() for _ in range(table.workload.turns)]
    ours.close()
    table.ours(mine)
    for name, checkout, job in rivals:
        try:
            with closing(pool.start(checkout)) as rival:
                checked = rival.begin(with_batches(job, first))
                table.rival(name, [rival.step() for _ in mine], mine, checked, first)
        except ContenderFailed as failure:
            table.fail(name, failure)


def with_batches(job, steps):
    return replace(job, batches=tuple(step.batches for step in steps))


class Table:
    def __init__(self, workload, device):
        self.workload, self.passed = workload, True
        self._tolerance = LOSS_TOLERANCE["bf16" if device == "cuda" or workload.fp8 else "fp32"]
        self._peak = known_peak_tflops(torch.cuda.get_device_name()) if device == "cuda" else None
        self._row("", *(name for name in COLUMNS if name != "MFU" or self._peak))

    def rate(self, steps):
        return self.workload.tokens / statistics.median(step.seconds for step in steps)

    def flops(self, steps):
        return self.rate(steps) * self.workload.flops_per_token

    def ours(self, steps):
        rate = f"{self.rate(steps):,.0f}"
        self._row("ours", rate, "", "", self._memory(steps), "", self._mfu(steps))

    def rival(self, name, theirs, mine, their_first, my_first):
        """Any untrained model's loss is about log(vocabulary), so compare gradient norms too."""
        pairs = list(zip(their_first, my_first, strict=True))
        losses = [abs(a.loss / b.loss - 1) for a, b in pairs]
        norms = [abs(a.norm / b.norm - 1) for a, b in pairs]
        them, us = self.rate(theirs), self.rate(mine)
        rates = f"{them:,.0f}", f"{us:,.0f}", f"{us / them:.2f}"
        self._row(name, *rates, self._memory(theirs), f"{max(losses):.1e}", self._mfu(theirs))
        has_our_losses = all(each <= self._tolerance for each in losses)
        if not (has_our_losses and all(each <= NORM_TOLERANCE for each in norms)):
            off = f"losses off by {max(losses):.1e}, gradient norms by {max(norms):.1e}"
            self.fail(name, f"it computes something else: {off}")

    def note(self, name, text):
        print(f"{name:<20}{text}", flush=True)

    def fail(self, name, reason):
        self.passed = False
        self.note(name, f"failed: {reason}")

    def _memory(self, steps):
        return f"{steps[-1].peak_bytes / 2**20:,.0f}"

    def _mfu(self, steps):
        return f"{self.flops(steps) / (self._peak * 1e12):.1%}" if self._peak else ""

    def _row(self, name, *cells):
        widths = COLUMNS.values()
        self.note(name, "".join(map(str.rjust, cells, widths)).rstrip())


def matmul_rates(size=2048):
    """The CPU's peak FLOP/s in a large square matmul."""
    matrix = torch.randn(size, size)
    ways = {"torch.mm": lambda: matrix @ matrix}
    if torch.backends.mkldnn.is_available():
        ways["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(
            matrix, matrix, None, "none", [], ""
        )
    rates = dict.fromkeys(ways, 0.0)
    for name, multiply in [*ways.items()] * 5:
        started = time.perf_counter()
        multiply()
        rates[name] = max(rates[name], 2 * size**3 / (time.perf_counter() - started))
    return rates
