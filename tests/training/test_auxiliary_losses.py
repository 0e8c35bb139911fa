"""A user's layer adds a loss through `run.training_pass`, as the MoE router does."""

import pytest
import torch
from support import Probe, fit

from megatron_bridge import Hook, InputError, Recipe, Trainer
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.engine

NORM = "decoder.layers.1.pre_mlp_layernorm"
WEIGHT = 0.5
SAME_METRICS = {
    "loss": "loss/cross_entropy",
    "loss/penalty": "loss/penalty",
    "grad_norm": "grad_norm",
}
LAYOUTS = [
    {},
    {"parallel.tp": 2},
    {"parallel.tp": 2, "parallel.sequence_parallel": True},
    {"parallel.cp": 2},
    {"parallel.pp": 2, "parallel.vpp": 2, "model.recompute_granularity": "full"},
]


class MasksPrompts(Hook):
    """Negative labels must reach the mask on every stage."""

    def on_forward_start(self, event):
        event.batch.labels[:, :5] = -100


class InTheLayer(Hook):
    def on_model_built(self, event):
        def penalize(module, inputs, output):
            if training := event.run.training_pass:
                mask = training.local_tokens(training.batch.loss_mask)
                loss = (output[..., 0].square() * mask).sum()
                return training.add_loss("loss/penalty", output, loss, WEIGHT)
            return output

        def build(module):
            module.register_forward_hook(penalize)
            return module

        event.patch(NORM, build)


class AtTheEnd(Probe):
    """The same loss on one rank, where the activation can wait for `LossComputed`."""

    def on_model_built(self, event):
        def build(module):
            module.register_forward_hook(lambda module, inputs, output: self._seen.append(output))
            return module

        event.patch(NORM, build)

    def on_loss_computed(self, event):
        event.add_loss("penalty", self._seen.pop()[..., 0].square().T, WEIGHT)

    def on_loop_end(self, event):
        self._seen.clear()


@pytest.mark.slow
def test_a_layers_loss_trains_as_a_term_at_the_end_does_in_every_layout(workspace):
    expected = workspace.fit(hooks=[MasksPrompts(), AtTheEnd()])[0]
    plain = workspace.fit(hooks=[MasksPrompts()])[0]
    assert expected.column("grad_norm") != pytest.approx(plain.column("grad_norm"), rel=1e-2)
    for layout in LAYOUTS:
        hooks = [MasksPrompts(), InTheLayer()]
        outcome = workspace.fit(layout=(2, layout), hooks=hooks)[0]
        for name, same_as in SAME_METRICS.items():
            assert outcome.column(name) == pytest.approx(expected.column(same_as), rel=1e-4), layout


@pytest.mark.parametrize(
    ("name", "is_summed", "message"),
    [("mine", False, "must be a scalar tensor"), ("loss", True, "the loop reports 'loss' itself")],
)
def test_a_mistaken_loss_is_refused(workspace, name, is_summed, message):
    class Mistaken(Hook):
        def on_model_built(self, event):
            def penalize(module, inputs, output):
                loss = output.sum() if is_summed else output
                return event.run.training_pass.add_loss(name, output, loss)

            event.patch(NORM, lambda module: module.register_forward_hook(penalize) and module)

    with pytest.raises(InputError, match=message):
        Trainer(workspace.recipe(), [Mistaken()]).fit()


def test_a_tuple_is_refused_as_the_activation(workspace):
    class OnALinearLayer(Hook):
        def on_model_built(self, event):
            def penalize(module, inputs, output):  # Megatron's are `(output, bias)`
                return event.run.training_pass.add_loss("mine", output, output[0].sum())

            event.patch(
                "*.linear_fc2", lambda layer: layer.register_forward_hook(penalize) and layer
            )

    with pytest.raises(InputError, match="must be a float tensor, not tuple"):
        Trainer(workspace.recipe(), [OnALinearLayer()]).fit()


class PlainModel(torch.nn.Module):
    """It has an in-place activation, and a slash in a parameter's name."""

    def __init__(self, inplace):
        super().__init__()
        self.table = torch.nn.Embedding(257, 8)
        self.relu = torch.nn.ReLU(inplace)
        self.heads = torch.nn.ModuleDict({"next/token": torch.nn.Linear(8, 257)})

    def forward(self, tokens):
        return self.heads["next/token"](self.relu(self.table(tokens)))


class InAPlainModel(Hook):
    def on_model_built(self, event):
        def penalize(module, inputs, output):
            if training := event.run.training_pass:
                loss = (output[..., 0] * training.batch.loss_mask).sum()
                return training.add_loss("penalty", output, loss)
            return output

        event.patch("table", lambda table: table.register_forward_hook(penalize) and table)


def test_a_plain_model_may_edit_the_activation_in_place_and_resumes_exactly(workspace):
    def recipe(inplace):
        model = {"family": PlainModel, "seq_length": 16, "options": {"inplace": inplace}}
        return Recipe.from_dict(workspace.recipe().to_dict() | {"model": model})

    (expected,) = fit(recipe(inplace=False), [InAPlainModel()])
    interrupted = recipe(inplace=True)
    fit(interrupted, [InAPlainModel(), Interrupt(at=2)])
    assert fit(interrupted, [InAPlainModel()])[0].history == expected.history
