"""Loss and epochs for each source of a blend."""

from typing import TYPE_CHECKING

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.hook import Hook

if TYPE_CHECKING:
    from torch import Tensor


class SourceMetrics(Hook):
    """Log the loss and the epochs of each source of a blend.

    The names are `source/<name>/loss` and `/epochs`. An evaluation gets each source's loss too.
    """

    _rows: "list[Tensor]" = []  # noqa: RUF012

    def on_step_start(self, event: events.StepStart) -> None:
        self._rows = []

    def on_loss_ready(self, event: events.LossReady) -> None:
        self._rows.append(_by_row(event.batch, event.token_losses))

    def on_step_end(self, event: events.StepEnd) -> None:
        import torch

        run, sources = event.run, event.run.sources()
        for source, total, count in torch.cat(self._rows).tolist() if self._rows else ():
            if count and source >= 0:
                run.log(f"source/{sources[int(source)].name}/loss", total / count, weight=count)
        for each in sources if run.ranks.is_main else ():
            run.log(f"source/{each.name}/epochs", each.epochs)

    def on_eval_batch_end(self, event: events.EvalBatchEnd) -> None:
        if len(sources := event.run.sources(event.split)) > 1:
            rows = _by_row(event.batch, event.token_losses)
            for index, source in enumerate(sources):  # all of them, which needs no read
                _, total, count = rows.where(rows[:, :1] == index, 0.0).sum(0)
                event.run.log(f"source/{source.name}/loss", total / count, weight=count)


def _by_row(batch: Batch, token_losses: "Tensor") -> "Tensor":
    """Each row's source, loss sum and token count, still on the device."""
    import torch

    mask = batch.loss_mask
    totals = (token_losses.where(mask != 0, 0.0) * mask).sum(1)
    return torch.stack([batch.source_ids.float(), totals.float(), mask.sum(1).float()], dim=1)
