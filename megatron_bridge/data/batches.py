"""This rank's part of a global batch, as microbatches on its device."""

import torch

from megatron_bridge.core.batch import Batch
from megatron_bridge.core.run import Ranks
from megatron_bridge.data.corpus import Samples
from megatron_bridge.data.order import Ids


def load_microbatches(
    samples: Samples, ids: Ids, micro_batch_size: int, ranks: Ranks, device: torch.device
) -> list[Batch]:
    """Data-parallel ranks take consecutive slices of `ids`."""
    fields = {}
    for name, array in samples.read(ids.reshape(ranks.dp_size, -1)[ranks.dp_rank]).items():
        tensor = torch.from_numpy(array)
        if device.type == "cuda":
            tensor = tensor.pin_memory().to(device, non_blocking=True)
        # Slices of one tensor share autograd's version counter, so editing one microbatch would
        # invalidate the pending backward pass of another.
        fields[name] = [part.clone() for part in tensor.split(micro_batch_size)]
    return [Batch(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
