"""What transformers' ESM-2 stores beside the weights that a run has."""

import logging

import torch

from megatron_bridge.convert.huggingface.pretrained_weights import PretrainedWeights
from megatron_bridge.errors import InputError
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.storage.hub import Repository

_CONTACTS = "esm.contact_head.regression"

_log = logging.getLogger(__name__)


def other_tensors(weight_map: WeightMap) -> dict[str, torch.Tensor]:
    """The rotary frequencies, and the contact head, which masked pretraining does not train.

    That head and the unused position table are the pretrained model's, if there is one.
    """
    model, architecture = weight_map.model, weight_map.architecture
    tensors = {
        f"{_CONTACTS}.weight": torch.zeros(1, model.num_layers * model.num_attention_heads),
        f"{_CONTACTS}.bias": torch.zeros(1),
    }
    if model.pretrained and model.load_weights:
        base = Repository(model.pretrained, model.pretrained_revision, may_download=False)
        try:
            unused = PretrainedWeights(base.weight_files(), weight_map).unused_tensors()
        except InputError:
            _log.warning("%s is not at hand, so the export's contact head is zero.", base.name)
        else:
            tensors |= {
                name: tensor
                for name, tensor in unused.items()
                if name.startswith(_CONTACTS) or model.positions in tensor.shape[:2]
                if not name.endswith(".inv_freq")
            }
    exact = 1 / model.rotary_base ** (torch.arange(0, model.head_size, 2) / model.head_size)
    for layer in range(model.num_layers):
        name = f"{architecture.body}.{architecture.layers}.{layer}.{architecture.frequencies}"
        tensors[name] = torch.tensor(model.stored_frequencies or exact.tolist())
    return tensors
