"""Loss and epochs for each source of a blend."""

from typing import TYPE_CHECKING

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_bridge.config.sections import Split


class SourceMetrics(Hook):
    """Log `source/<name>/loss` and `/epochs`, and each source's loss in an evaluation."""

    _rows: "list[Tensor]" = []  # noqa: RUF012

    def on_step_start(self, event: events.StepStart) -> None:
        self._rows = []

    def on_loss_ready(self, event: events.LossReady) -> None:
        self._rows.append(_by_row(event.batch, event.token_losses))

    def on_step_end(self, event: events.StepEnd) -> None:
        self._log_losses(event.run, "train", self._rows)
        for source in event.run.sources() if event.run.ranks.is_main else ():
            event.run.log(f"source/{source.name}/epochs", source.epochs)

    def on_eval_batch_end(self, event: events.EvalBatchEnd) -> None:
        if len(event.run.sources(event.split)) > 1:
            self._log_losses(event.run, event.split, [_by_row(event.batch, event.token_losses)])

    def _log_losses(self, run: Run, split: "Split", rows: "list[Tensor]") -> None:
        import torch

        sources = run.sources(split)
        for source, total, count in torch.cat(rows).tolist() if rows else ():
            if count and source >= 0:
                run.log(f"source/{sources[int(source)].name}/loss", total / count, weight=count)


def _by_row(batch: Batch, token_losses: "Tensor") -> "Tensor":
    """Each row's source, loss sum and token count, still on the device."""
    import torch

    mask = batch.loss_mask
    totals = (token_losses.where(mask != 0, 0.0) * mask).sum(1)
    return torch.stack([batch.source_ids.float(), totals.float(), mask.sum(1).float()], dim=1)
