"""Counts the loss's memory traffic and an MoE step's operators, independently of machine speed."""

import contextlib
import functools
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from costs import train
from generated_code import accesses, kernels_in
from torch._inductor.codecache import PyCodeCache
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from workloads import Workload, llama, with_experts

from megatron_bridge import Hook

MAX_BYTES, MAX_GROWTH = 10, 0.2
# The prime factor identifies tensors with a vocabulary dimension. Among those, only the logits have
# more than HIDDEN values per vocabulary entry.
VOCABULARY, HIDDEN = 64 * 67, 32
DENSE = Workload(llama(1, HIDDEN, 64, 2, 2, VOCABULARY), 56, 2, 1)
BF16 = "hooks.mixed_precision.dtype=bf16"
LOSSES = {
    "cross-entropy": [],
    "with z-loss and label smoothing": [
        "loss.terms.z_loss.weight=1e-4",
        "loss.terms.cross_entropy.label_smoothing=0.1",
    ],
}
_MATMUL = re.compile(r"mm_?$|linear")
_TOUCHES_FEW = re.compile(r"gather|scatter\w*_$|index(_put_|_add_|_select)?$|empty|view|resize")
_ONLY_WRITES = ("copy_", "fill_", "zero_")


def is_logits(elements):
    return elements % VOCABULARY == 0 and elements > VOCABULARY * HIDDEN


class Tally(TorchDispatchMode):
    """Counts operators and generated kernels, and the bytes of logits that they read and write."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or compiled functions would run eagerly

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        name = operator.__name__.partition(".")[0]
        self.calls[name] += 1
        is_view = getattr(operator, "is_view", False)
        if not (is_view or _MATMUL.search(name) or _TOUCHES_FEW.search(name)):
            read = arguments[1:] if name in _ONLY_WRITES else arguments
            for each in tree_leaves((read, result)):
                if isinstance(each, torch.Tensor) and is_logits(each.numel()):
                    self.bytes[name] += each.nbytes
        return result

    @contextlib.contextmanager
    def watching_kernels(self):
        """Generated kernels bypass the dispatcher, so wrap each in the module that calls it."""
        with contextlib.ExitStack() as stack:
            for module in set(PyCodeCache.modules):
                for name, source in kernels_in(Path(module.__file__).read_text()).items():
                    kernel = getattr(module, name)
                    launch = getattr(kernel, "run", kernel)  # Triton's, or C++'s
                    counted = functools.partial(self._launch, name, source, launch)
                    replacement = (
                        SimpleNamespace(run=counted) if hasattr(kernel, "run") else counted
                    )
                    stack.enter_context(patch.object(module, name, replacement))
            # A kernel that was generated from here on would be missed.
            stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            yield

    def _launch(self, name, source, launch, *arguments, **options):
        self.calls[name] += 1
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if any(is_logits(each.numel()) for each in tensors):
            self.bytes[name] += logit_bytes(source, arguments)
        return launch(*arguments, **options)


def logit_bytes(source, arguments):
    """The bytes of logits that a kernel moves. Gathering each row's label is too small to count."""
    total = 0
    for tensor, elements, size in accesses(source, arguments):
        if tensor is None:
            total += elements * size if is_logits(elements) else 0
        elif is_logits(tensor.numel()) and elements >= VOCABULARY:
            total += min(elements, tensor.numel()) * size
    return total


class TallyPasses(Hook):
    """Counts the second step's forward and backward passes. The first step compiles."""

    _tally: Tally
    _stack: contextlib.ExitStack

    def on_step_start(self, event):
        self._stack = contextlib.ExitStack()
        if event.step == 2:
            self._stack.enter_context(self._tally.watching_kernels())
            self._stack.enter_context(event.run.around_passes(lambda *_: self._tally))

    def on_gradients_ready(self, event):
        self._stack.close()


def tally(workload, options, overrides):
    hook = TallyPasses()
    hook._tally = Tally()
    train(workload, options, 2, [hook], [BF16, *overrides])
    return hook._tally


def bytes_a_logit(options, overrides):
    """By operator or kernel."""
    counted = +tally(DENSE, options, overrides).bytes
    if not counted:
        raise RuntimeError("nothing touched a tensor of the logits' size, so the count is wrong")
    return {name: each / (DENSE.tokens * VOCABULARY) for name, each in counted.items()}


def operators(options, experts):
    """The number of operator calls, with enough tokens for every expert to get some."""
    workload = Workload(with_experts(llama(2, HIDDEN, 32, 2, 2, 512), experts, top=2), 256, 2, 1)
    return tally(workload, options, ["model.moe.aux_loss_coeff=0.01"]).calls.total()


def report(options):
    """Prints both counts, and returns whether they meet their targets."""
    print(f"bytes a logit outside the products, in bf16 (compiled: at most {MAX_BYTES})")
    is_met = True
    for kernels in ("eager", "compiled"):
        for label, overrides in LOSSES.items():
            parts = bytes_a_logit(options, [f"kernels={kernels}", *overrides])
            listed = ", ".join(f"{name[:40]} {each:g}" for name, each in parts.items())
            print(f"{sum(parts.values()):>8g}  {kernels}, {label}: {listed}", flush=True)
            if kernels == "compiled" and sum(parts.values()) > MAX_BYTES:
                is_met = False
    few, many = operators(options, 4), operators(options, 64)
    print(f"operators in the forward and backward passes (within {MAX_GROWTH:.0%} of each other)")
    print(f"{few:>8,}  4 experts\n{many:>8,}  64 experts: {many / few - 1:+.1%}")
    return is_met and abs(many / few - 1) <= MAX_GROWTH
