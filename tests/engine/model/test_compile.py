"""`compile: true` changes the speed, and nothing that a hook or a checkpoint sees."""

import pytest
import torch
from support import DP2, ONE_RANK, Probe, assert_same_metrics, needs_compiler, read_tensors

from megatron_bridge import Hook

pytestmark = [pytest.mark.engine, needs_compiler, pytest.mark.slow]

CHANGES = {"model.num_layers": 2, "hooks.layer_statistics": {"every": 2}}
COMPILE = {"compile": True}


class CountsGraphs(Probe):
    def on_setup(self, event):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()

    def on_backward_end(self, event):
        self._seen.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_layers_give_the_same_run(workspace, device):
    changes = CHANGES | {"model.moe": {"num_experts": 4, "layer_freq": 2}}
    (expected,) = workspace.fit(changes)
    (outcome,) = workspace.fit(changes, COMPILE, {"device": device}, hooks=[CountsGraphs()])
    assert outcome.seen[-1] > 0
    assert_same_metrics(outcome, expected)
    assert read_tensors(outcome.checkpoint()).keys() == read_tensors(expected.checkpoint()).keys()


@pytest.mark.parametrize(
    "layout", [ONE_RANK, (2, {"parallel.overlap_param_gather": True})], ids=["alone", "gathering"]
)
def test_32_layers_share_one_compilation(workspace, shared_workspace, layout):
    changes = {"model.num_layers": 32, "train.train_iters": 3}
    hooks = [CountsGraphs()]
    outcome, *_ = workspace.fit(changes, COMPILE, layout=layout, hooks=hooks)
    assert set(outcome.seen) == {1}
    assert_same_metrics(outcome, shared_workspace.reference(changes))


class PenalizesALayer(Hook):
    modules = "decoder.layers.2.mlp"

    def on_module_output(self, event):
        event.add_loss("penalty", lambda output: output.abs().sum(-1))


def test_a_layer_with_hooks_does_not_take_the_graph_of_one_without(workspace, monkeypatch):
    compile = torch.compile  # Dynamo alone decides this, and takes far less time than Inductor
    monkeypatch.setattr(torch, "compile", lambda call, **_: compile(call, backend="eager"))
    changes = {"hooks.lora.targets": "*.1.*.linear_qkv", "model.recompute_granularity": "full"}
    outcome, expected = (
        workspace.fit(changes, each, hooks=[PenalizesALayer(), CountsGraphs()])[0]
        for each in (COMPILE, {})
    )
    torch.compiler.reset()
    assert outcome.seen[-1] > 0
    assert_same_metrics(outcome, expected)


class AsksAutograd(Probe):
    def on_train_start(self, event):
        self._weights = list(event.run.parameters("*.linear_*.weight").values())

    def on_loss_computed(self, event):
        gradients = torch.autograd.grad(event.token_losses.sum(), self._weights, retain_graph=True)
        self._seen.append(float(torch.nn.utils.get_total_norm(gradients)))


def test_a_hook_can_ask_autograd_for_the_weights_that_it_holds(workspace):
    one_step = {"train.train_iters": 1}
    outcome, expected = (
        workspace.fit(one_step, c, hooks=[AsksAutograd()])[0] for c in (COMPILE, {})
    )
    assert outcome.seen == pytest.approx(expected.seen, rel=1e-4)
    assert_same_metrics(outcome, expected)


class Packs(Hook):
    """The rows of each microbatch have another number of documents, from one to seven."""

    def on_forward_start(self, event):
        count = 1 + (4 * (event.step - 1) + event.microbatch) % 7
        lengths = torch.tensor([[2] * (count - 1) + [18 - 2 * count]] * 2)
        event.batch["document_lengths"] = lengths


@pytest.mark.parametrize("how", [COMPILE, {"kernels": "compiled"}], ids=["layers", "kernels"])
def test_neither_more_layers_nor_other_documents_compile_again(workspace, how):
    one, many = (
        workspace.fit(how, {"model.num_layers": n}, hooks=[Packs(), CountsGraphs()])[0]
        for n in (1, 10)
    )
    assert set(many.seen) == set(one.seen) == {one.seen[0]}
    assert_same_metrics(many, *workspace.fit({"model.num_layers": 10}, hooks=[Packs()]))


class LooksDuringBackward(Probe):
    """From the third step on, it also waits for one weight's gradient."""

    _awaited: list = []  # noqa: RUF012

    def on_train_start(self, event):
        (replica,) = event.run.engine.optimizer.replicas
        (norm,) = event.run.parameters("decoder.layers.0.input_layernorm.weight").values()
        layers = event.run.engine.model.chunks[0].decoder.layers[1:]
        matrices = [each for each in layers.parameters() if each.dim() == 2]

        def look(_):
            is_reducing = any(group.grad_reduce_handle for group in replica.bucket_groups)
            self._seen.append((is_reducing, sum(m.grad_added_to_main_grad for m in matrices)))

        norm.register_hook(look)

    def on_step_start(self, event):
        if event.step == 3:
            (weight,) = event.run.parameters("decoder.layers.2.mlp.linear_fc1.weight").values()
            weight.register_hook(lambda gradient: self._awaited.append(bool(gradient.any())))


def test_gradients_go_straight_into_the_buffers_and_travel_early(workspace):
    (expected,) = workspace.fit()
    for outcome in workspace.fit(COMPILE, layout=DP2, hooks=[LooksDuringBackward()]):
        assert outcome.seen[2:] == [(False, 12), (True, 12), *[(False, 11), (True, 11)] * 2]
        assert outcome.hooks[-1]._awaited == [True] * 4
        assert_same_metrics(outcome, expected)
