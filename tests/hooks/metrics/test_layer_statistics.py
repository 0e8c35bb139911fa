"""Norms by layer, against plain formulas and across layouts."""

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2_VPP2,
    TP2,
    Probe,
    Weights,
    documents,
    fit,
    json_lines,
    weights_at,
)

from megatron_bridge import Hook, Recipe, RecipeError
from megatron_bridge.hooks import LayerStatistics
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

LAYERS = ["embedding", *(f"decoder.layers.{i}" for i in range(4)), "decoder.final_layernorm"]
INNER = ["*.word_embeddings", "*.linear_fc1", "*.self_attention"]


def statistics(line):
    return {name: value for name, value in line.items() if name.startswith("layer/")}


class Awkward(Hook):
    def on_model_built(self, event):
        event.freeze("decoder.layers.1.*")

    def on_forward_start(self, event):
        event.batch.labels[:, 1] = -100


class Tape(Probe):
    """The counted outputs of every layer, and the gradients, in the first step."""

    modules = tuple(LAYERS)

    def on_forward_start(self, event):
        self._mask = event.batch.loss_mask.bool() & (event.batch.labels >= 0)

    def on_module_output(self, event):
        if event.step == 1:
            self._seen.append((event.name, event.output.transpose(0, 1)[self._mask].clone()))

    def on_gradients_ready(self, event):
        if event.step == 1:
            gradients = event.run.parameter_state("unused").gradients
            self._gradients = {name: each.clone() for name, each in gradients.items()}


def train(workspace, *changes, hooks=(), layout=ONE_RANK):
    """On rows with padded tails."""
    path = workspace.write(
        "short.jsonl", json_lines(text[:5] + "and more" for text in documents(11))
    )
    recipe = {
        "data": {"train": str(path), "whole_documents": True},
        "train.train_iters": 2,
        "model.tie_embeddings": True,
    }
    given = {
        "awkward": Awkward(),
        "layers": LayerStatistics(every=1, groups={"norms": "*layernorm*"}),
        "inner": LayerStatistics(every=1, layers=INNER),
    }
    nproc, parallel = layout
    given |= {type(hook).__name__.lower(): hook for hook in hooks}
    return fit(workspace.recipe(recipe, parallel, *changes), given, nproc=nproc)[0]


@pytest.fixture(scope="module")
def one_rank(shared_workspace):
    return train(shared_workspace, hooks=[Weights(), Tape()])


def test_the_figures_are_those_of_the_whole_tensors(one_rank):
    line, tape, weights = one_rank.metrics[0], one_rank.hooks[-1], weights_at(1, [one_rank])

    def norm(tensors, part):
        return sum(float(t.square().sum()) for name, t in tensors.items() if part in name) ** 0.5

    for layer, part in [*zip(LAYERS, LAYERS, strict=True), ("norms", "layernorm")]:
        assert line[f"layer/{layer}/weight_norm"] == pytest.approx(norm(weights, part), rel=1e-5)
        expected = norm(tape._gradients, part)
        assert line[f"layer/{layer}/grad_norm"] == pytest.approx(expected, rel=1e-5)
    for layer in LAYERS:
        outputs = torch.cat([output for name, output in tape.seen if name == layer])
        assert len(outputs) < 8 * 15
        expected = float(outputs.square().mean().sqrt())
        assert line[f"layer/{layer}/activation_rms"] == pytest.approx(expected, rel=1e-5)
    assert line["layer/decoder.layers.1/grad_norm"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (TP2, {"train.micro_batch_size": 1}),
        (PP2_VPP2, {"model.recompute_granularity": "full"}),
    ],
    ids=["tp2", "pp2-vpp2-recomputed"],
)
def test_every_layout_gives_the_same(shared_workspace, one_rank, layout, changes):
    outcome = train(shared_workspace, changes, layout=layout)
    for ours, expected in zip(outcome.metrics, one_rank.metrics, strict=True):
        assert statistics(ours) == pytest.approx(statistics(expected), rel=1e-5)


class CountPadding(Hook):
    def on_forward_start(self, event):
        event.run.log("padding_rows", (event.batch.sample_ids < 0).sum(), reduce="sum")


@pytest.mark.slow
def test_a_run_that_is_back_on_more_ranks_leaves_out_the_padding_rows(workspace, one_rank):
    changes = {"run_dir": workspace.folder / "run", "train.micro_batch_size": 8}
    train(workspace, changes, hooks=[Interrupt(at=1)])
    outcome = train(workspace, changes, hooks=[CountPadding()], layout=DP2)
    assert outcome.column("padding_rows") == [8]
    for ours, expected in zip(outcome.metrics, one_rank.metrics, strict=True):
        assert statistics(ours) == pytest.approx(statistics(expected), rel=1e-5)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([torch.nn.GRU(3, 5, batch_first=True)])
        self.head, self.gain = torch.nn.Linear(5, 2), torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, inputs):
        return self.head(self.blocks[0](inputs)[0][:, -1]) * self.gain


def sequences():
    inputs = torch.arange(7 * 4 * 3.0).sin().view(7, 4, 3)
    return torch.utils.data.TensorDataset(inputs, inputs[:, 0, :2])


def test_a_plain_module_in_the_steps_that_every_picks(tmp_path):
    class Watch(Weights):
        def on_step_start(self, event):
            self._ids = list(event.sample_ids)

        def on_forward_end(self, event):
            head = event.run.engine.model.chunks[0].get_submodule("head")
            assert bool(head._forward_hooks) == (event.step == 2)

    values = {
        "run_dir": tmp_path / "run",
        "device": "cpu",
        "model": {"family": Plain},
        "data": {"train": f"{__file__}:sequences"},
        "loss": {"terms": {"huber": {}}},
        "train": {"train_iters": 2, "global_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"lr": 1e-2},
        "hooks": {"console": False, "layer_statistics": {"every": 2}},
    }
    [outcome] = fit(Recipe.from_dict(values), hooks=[watch := Watch()])
    first, second = map(statistics, outcome.metrics)
    model = Plain()
    model.load_state_dict(weights_at(1, [outcome]))
    states = model.blocks[0](sequences().tensors[0][watch._ids])[0].detach()
    assert not first
    assert {name.split("/")[1] for name in second} == {"blocks.0", "head", "gain"}
    for layer, output in {"blocks.0": states, "head": model.head(states[:, -1])}.items():
        expected = output.square().mean().sqrt().item()
        assert second[f"layer/{layer}/activation_rms"] == pytest.approx(expected, rel=1e-5)


def test_mistaken_patterns_are_reported_together(workspace):
    hook = LayerStatistics(layers=["mlp", "embedding"], groups={"embedding": "*", "b": "*.bais"})
    with pytest.raises(RecipeError, match=r"(?s)layers: no.*a layer has this.*groups\.b: no"):
        workspace.fit(hooks=[hook])
