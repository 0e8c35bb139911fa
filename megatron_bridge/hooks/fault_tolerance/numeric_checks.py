"""The recipe's `numeric_checks`: a hook that is present only when one of them is on."""

import zlib

import torch

from megatron_bridge.config.sections.train import NumericChecksConfig
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.hooks.metrics.params_norm import log_params_norm
from megatron_bridge.training.run import Engine


class NumericChecks(Hook):
    checks: NumericChecksConfig

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        if not self.checks.num_zeros:
            return
        engine: Engine = event.run.engine
        # Counted down from the model's size, which leaves out the vocabulary's padding.
        if event.run.ranks.is_main:
            shapes = [engine.model.shapes[name] for name in engine.model.trainable_names]
            event.run.log("num_zeros", sum(torch.Size(s).numel() for s in shapes), reduce="sum")
        if counts := [torch.count_nonzero(each) for each in engine.optimizer.gradients()]:
            event.run.log("num_zeros", -torch.stack(counts).sum(), reduce="sum")

    def on_step_end(self, event: events.StepEnd) -> None:
        engine: Engine = event.run.engine
        if self.checks.params_norm:
            log_params_norm(event.run)
        if self.checks.replica_hash_every and event.step % self.checks.replica_hash_every == 0:
            _compare_replicas(engine)


def _compare_replicas(engine: Engine) -> None:
    """Data-parallel replicas, tensor-parallel duplicates and tied copies must all be equal."""
    hashes = {
        (shard.name, offset): zlib.crc32(
            view.contiguous().view(-1).view(torch.uint8).cpu().numpy().data
        )
        for shard in engine.model.shards
        for offset, view in shard.views(shard.parameter.detach())
    }
    first_seen: dict[tuple[str, tuple[int, ...]], tuple[int, int]] = {}
    for rank, theirs in enumerate(engine.world.gather_objects(hashes)):
        for block, digest in theirs.items():
            other, expected = first_seen.setdefault(block, (rank, digest))
            if digest != expected:
                raise RuntimeError(
                    f"{block[0]} differs between ranks {other} and {rank}. Look for a hook that "
                    "changes weights or losses on some ranks only, or for faulty hardware."
                )
