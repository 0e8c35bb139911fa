import importlib
import inspect
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import TP2, Probe, on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_bridge import Batch
from megatron_bridge.core import shapes
from megatron_bridge.engine.compat.cpu import megatron_on_cpu
from megatron_bridge.engine.model import cross_entropy
from megatron_bridge.engine.optim.optimizer import squared_norms
from megatron_bridge.engine.pipeline import one_per_chunk
from megatron_bridge.training import loop

pytestmark = pytest.mark.engine


def test_one_iterator_becomes_independent_cursors():
    source = (Batch(tokens=torch.tensor([i])) for i in range(3))
    first, second = one_per_chunk(source, 2)
    assert [next(first).tokens.add_(10).item() for _ in range(3)] == [10, 11, 12]
    assert [batch.tokens.item() for batch in second] == [0, 1, 2]


def test_a_callers_list_of_iterators_passes_through():
    mine = [iter([]), iter([])]
    assert one_per_chunk(mine, 2) is mine
    with pytest.raises(ValueError, match="each of 3 chunks"):
        one_per_chunk(mine, 3)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def check_cross_entropy(placement):
    rank, ranks = placement.rank, placement.world_size
    dist.init_process_group("gloo", placement.rendezvous, rank=rank, world_size=ranks)
    shapes.LOGITS_PER_CHUNK["cpu"], shapes.MIN_ROWS_PER_CHUNK = 0, 16
    torch.manual_seed(0)
    errors = []
    for vocabulary in (101, 40, 128):  # at 40, one of two ranks holds nothing but padding
        hidden = (5 * torch.randn(23, 3, 8)).requires_grad_()
        whole = torch.randn(128, 8, requires_grad=True)
        labels, mask = torch.randint(vocabulary, (3, 23)), torch.rand(3, 23).round()
        logits = (hidden @ whole[:vocabulary].T).permute(1, 2, 0).double()
        losses = F.cross_entropy(logits, labels, reduction="none")
        layer = cross_entropy.OutputLayer(whole.chunk(ranks)[rank], vocabulary, dist.group.WORLD)

        def through_tokens(layer=layer, hidden=hidden, labels=labels, mask=mask):
            losses, logsumexp = layer.token_losses(hidden, labels)
            return (losses * mask).sum() + logsumexp.square().mean()

        for compute, expected in [
            (lambda: 0.3 * layer.loss_sum(hidden, labels, mask)[0], 0.3 * (losses * mask).sum()),  # noqa: B023
            (through_tokens, (losses * mask).sum() + logits.logsumexp(1).square().mean()),
        ]:
            with LargestTensor() as largest:
                ours = compute()
                of_hidden, of_weight = torch.autograd.grad(ours, (hidden, whole))
            assert largest.size <= 16 * 128
            dist.all_reduce(of_weight)
            reference = (
                expected,
                *torch.autograd.grad(expected, (hidden, whole), retain_graph=True),
            )
            for got, want in zip((ours, of_hidden, of_weight), reference, strict=True):
                errors.append(((got - want).norm() / want.norm()).item())
        errors.append(
            ((layer.loss_sum(hidden, labels, mask)[1] - losses).norm() / losses.norm()).item()
        )
    return errors


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_chunked_loss_equals_the_plain_formula_and_never_holds_all_logits(ranks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for errors in on_ranks(check_cross_entropy, ranks):
        assert len(errors) == 21
        assert all(error < 1e-5 for error in errors)


class ComparesShards(Probe):
    def on_model_built(self, event):
        engine = event.run.engine
        theirs = engine.model.chunks[0].sharded_state_dict(
            metadata={"dp_cp_group": engine.world.groups.dp_cp}
        )
        for shard in engine.model.shards:
            described = theirs[shard.name]
            parts = described.build() if hasattr(described, "build_fn") else [described]
            offsets = [tuple(part.global_offset[part.prepend_axis_num :]) for part in parts]
            self._seen.append(([block.offset for block in shard.blocks], offsets))


@pytest.mark.slow
def test_shards_lie_where_megatrons_checkpoints_put_them(workspace):
    for outcome in workspace.fit({"train.train_iters": 1}, layout=TP2, hooks=[ComparesShards()]):
        assert len(outcome.seen) == 26
        assert all(ours == theirs for ours, theirs in outcome.seen)


def test_the_norm_of_a_large_tensor_is_accurate():
    values = torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    assert squared_norms([values]).item() == pytest.approx(
        values.double().square().sum().item(), rel=1e-5
    )


def test_the_cpu_adapter_reaches_late_imports_and_leaves_torch_alone(monkeypatch):
    name = "megatron.core.energy_monitor"
    monkeypatch.delitem(sys.modules, name, raising=False)
    real = torch.cuda.current_device
    with megatron_on_cpu():
        module = importlib.import_module(name)
        assert module.torch.cuda.current_device() == torch.device("cpu")
        assert torch.cuda.current_device is real
    assert module.torch is torch


def test_the_loop_fits_a_screen_and_names_no_feature():
    source = inspect.getsource(loop.train)
    assert len(source.splitlines()) <= 60
    assert not re.search(r"(?i)precision|\bema\b|checkpoint|profil|eval|console|\blog", source)
