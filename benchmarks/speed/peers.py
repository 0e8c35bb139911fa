"""The peers: other trainers to compare with.

A peer is a function of `(recipe, read_weights, steps, between)`. It trains on `steps`, each a list
of microbatches, over and over, and calls `between(loss, gradient norm)` after each.
"""

from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Peer:
    module: str
    function: str
    package: str | None = None
    """A package that the peer needs, and that this project does not depend on."""
    needs_gpu: bool = False
    has_encoder: bool = True

    def obstacle(self, workload, device):
        """The reason why this peer cannot run the workload, or None."""
        if self.package and not find_spec(self.package):
            return f"{self.package} is not installed"
        if self.needs_gpu and device != "cuda":
            return "it needs a GPU"
        if workload.is_encoder and not self.has_encoder:
            return "it has no ESM-2"
        if self.function == "with_local_layers" and (workload.packed or workload.seq_length > 1024):
            return "its attention keeps every score, and takes no packed rows"
        if self.function == "with_expert_loop" and "moe" not in workload.model:
            return "the model has no experts"
        return None


PEERS = {
    "transformers": Peer("with_transformers", "plain"),
    "expert-loop": Peer("with_transformers", "with_expert_loop"),
    "compiled": Peer("with_transformers", "compiled"),
    "lightning": Peer("with_transformers", "with_lightning", "lightning"),
    "liger": Peer(
        "with_transformers", "with_liger", "liger_kernel", needs_gpu=True, has_encoder=False
    ),
    "megatron": Peer("with_megatron", "with_local_layers", has_encoder=False),
    "megatron-te": Peer(
        "with_megatron", "with_te_layers", "transformer_engine", needs_gpu=True, has_encoder=False
    ),
}


def masked_labels(step):
    """Each microbatch's labels, with -100 where the loss mask is 0, and the unmasked count."""
    count = sum(batch["loss_mask"].sum().item() for batch in step)
    return [batch["labels"].where(batch["loss_mask"] != 0, -100) for batch in step], count
