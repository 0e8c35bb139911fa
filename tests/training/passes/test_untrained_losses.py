"""Every `add_loss` warns, once, of a loss that has no gradient."""

import logging
import re

import pytest
from support import PP2

from megatron_bridge import Hook

SHORT = {"train.train_iters": 2, "train.global_batch_size": 4, "hooks.checkpoint": False}


class AddsLosses(Hook):
    modules = "decoder.layers.2"

    def on_model_built(self, event):
        def penalize(module, inputs, output):
            add_loss, loss = event.run.training_pass.add_loss, output.square().sum()
            add_loss("layer unused", output, loss)
            output = add_loss("layer detached", output, loss.detach())
            output = add_loss("layer logged", output, loss.detach(), weight=0)
            return add_loss("layer trained", output, loss)

        event.patch("*.2.input_layernorm", lambda n: n.register_forward_hook(penalize) and n)

    def on_module_output(self, event):
        event.add_loss("module detached", lambda rows: event.output.mean(-1).T)
        event.add_loss("module logged", lambda rows: rows.argmax(-1), weight=0)
        event.add_loss("module trained", lambda rows: rows.mean(-1))

    def on_loss_computed(self, event):
        losses = event.token_losses
        event.add_loss("end detached", losses.detach())
        event.add_loss("end logged", losses.detach(), weight=0)
        event.add_loss("end trained", losses if event.microbatch else losses.detach())


def warned_of(text):
    return re.findall(r"The loss '(.+?)' of hook '(\w+)'.* has no gradient", text)


@pytest.mark.parametrize("recomputation", [None, "full"])
def test_each_kind_warns_once_and_names_the_hook(workspace, notices, recomputation):
    workspace.fit(SHORT, {"model.recompute_granularity": recomputation}, hooks=[AddsLosses()])
    names = ["end detached", "layer detached", "layer unused", "module detached"]
    assert sorted(warned_of(notices.text)) == [(name, "adds_losses") for name in names]


class OnFrozenLayers(Hook):
    modules = "decoder.layers.?"

    def on_train_start(self, event):
        handler = logging.FileHandler(event.run.directory / "warnings")  # which all ranks append to
        logging.getLogger("megatron_bridge").addHandler(handler)

    def on_module_output(self, event):
        event.add_loss("all", lambda rows: rows.mean(-1))
        if event.name.endswith("2"):
            event.add_loss("frozen", lambda rows: rows.mean(-1))


@pytest.mark.slow
def test_the_main_rank_warns_of_frozen_layers_on_another_stage(workspace):
    frozen = {"hooks.finetune.train": "*.3.*"}
    folder = workspace.fit(SHORT, frozen, layout=PP2, hooks=[OnFrozenLayers()])[0].result.directory
    assert warned_of((folder / "warnings").read_text()) == [("frozen", "on_frozen_layers")]
