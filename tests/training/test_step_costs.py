"""What a step must not do more often as it grows, and what it must overlap."""

import pytest
import torch
from support import DP2, ONE_RANK, Probe
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_bridge import Hook

pytestmark = [pytest.mark.engine, pytest.mark.slow]

READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__float__",
    "__int__",
    "__bool__",
    "__index__",
    "nonzero",
}


class Reads(TorchFunctionMode):
    """Counts the calls that on a GPU would wait for it."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))


class CountsReads(Probe):
    def on_step_start(self, event):
        if event.step == 2:
            self._reads = Reads().__enter__()
        elif event.step == 3:
            self._reads.__exit__(None, None, None)
            self._seen = self._reads.count


class LogsTensors(Hook):
    name: str

    def on_loss_ready(self, event):
        event.run.log(self.name, event.token_losses.max(), reduce="max")


def test_reads_from_the_device_grow_with_neither_microbatches_nor_hooks(workspace):
    blend = {"data.train": [{"path": workspace.text_of(40, name)} for name in ("a.txt", "b.txt")]}

    def reads(micro_batch_size, hooks):
        hooks = [*(LogsTensors(name=f"m{number}") for number in range(hooks)), CountsReads()]
        return workspace.fit(blend, {"train.micro_batch_size": micro_batch_size}, hooks=hooks)[
            0
        ].seen

    assert reads(8, hooks=1) == reads(1, hooks=5) == 3


class LooksDuringBackward(Probe):
    def on_train_start(self, event):
        (replica,) = event.run.engine.optimizer.replicas
        (weight,) = event.run.parameters("decoder.layers.0.input_layernorm.weight").values()
        groups, seen = replica.bucket_groups, self._seen
        weight.register_hook(lambda _: seen.append(any(g.grad_reduce_handle for g in groups)))


def test_gradients_travel_while_the_last_backward_pass_goes_on(workspace):
    for outcome in workspace.fit(layout=DP2, hooks=[LooksDuringBackward()]):
        assert outcome.seen[2:] == [False, True] * 3  # the first step only takes measure


def test_onednn_gives_the_same_run(workspace, monkeypatch):
    losses = []
    monkeypatch.setattr("megatron_bridge.engine.kernels.linear._SMALLEST_FOR_ONEDNN", 1)
    for is_amd in False, True:
        monkeypatch.setattr("megatron_bridge.engine.kernels.linear._IS_AMD", is_amd)
        (outcome,) = workspace.fit()
        losses.append(outcome.column("loss") + outcome.column("grad_norm"))
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)


def test_experts_add_no_read_from_the_device(workspace):
    experts = {"model.moe": {"num_experts": 4}}
    split = 2, {"parallel.tp": 2, "parallel.sequence_parallel": True}
    for layout in ONE_RANK, split:
        dense, mixed = (
            workspace.fit(each, layout=layout, hooks=[LogsTensors(name="m"), CountsReads()])[0]
            for each in ({}, experts)
        )
        assert mixed.seen == dense.seen


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


class CountsOperators(Probe):
    def on_forward_start(self, event):
        self._operators = Operators().__enter__()

    def on_backward_end(self, event):
        self._operators.__exit__(None, None, None)
        self._seen = self._operators.count
        del self._operators


@pytest.mark.parametrize("layout", [ONE_RANK, DP2], ids=["one rank", "dp2"])
def test_64_experts_take_as_many_operators_as_4(workspace, layout):
    # A hidden size at which DDP pads no bucket, as with any model of a real size.
    changes = {"model.num_layers": 2, "model.hidden_size": 128, "train.train_iters": 2}
    few, many = (
        workspace.fit(
            changes, {"model.moe.num_experts": n}, layout=layout, hooks=[CountsOperators()]
        )
        for n in (4, 64)
    )
    assert few[0].seen > 100
    assert many[0].seen == pytest.approx(few[0].seen, rel=0.05)
