"""Turns a checkpoint of transformers' own module back into that module."""

from pathlib import Path
from typing import Any

from megatron_bridge.convert.weights import StoredModel
from megatron_bridge.models.transformers_module import (
    module_config,
    new_module,
    without_progress_bars,
)


def restored_module(stored: StoredModel) -> Any:
    """With its adapters merged in. All of it is in the host's memory."""
    settings = stored.contents.as_module
    assert settings is not None
    module = new_module(settings, module_config(settings, stored.contents.vocab_size), stored.dtype)
    weights = module.state_dict(keep_vars=True)
    parameters = dict(module.named_parameters())
    for name, read in stored.plain_weights().items():
        weights[name].data = read() if name in parameters else stored.read(name)
    return module.eval()


def write_module(stored: StoredModel, out: Path) -> None:
    """transformers gives the tensors the names and the layout that its files have."""
    with without_progress_bars():
        restored_module(stored).save_pretrained(out)
