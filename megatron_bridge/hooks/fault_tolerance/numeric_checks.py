"""The hook behind the recipe's `numeric_checks`. A run has it only when a check is on."""

from megatron_bridge.config.sections.train import NumericChecksConfig
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.hooks.metrics.params_norm import log_params_norm


class NumericChecks(Hook):
    checks: NumericChecksConfig

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        import torch

        if not self.checks.num_zeros:
            return
        if gradients := event.run.gradient_shards(unscale=False).values():
            elements = sum(each.numel() for each in gradients)
            nonzero = torch.stack([each.count_nonzero() for each in gradients]).sum()
            event.run.log("num_zeros", elements - nonzero, reduce="sum")

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.checks.params_norm:
            log_params_norm(event.run)
        if self.checks.replica_hash_every and event.step % self.checks.replica_hash_every == 0:
            event.run.compare_replicas()
