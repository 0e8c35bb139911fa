"""The training loop. Everything that it does not name is a hook."""

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.training.boundary import Boundary, Ending
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.step import Step


def train(step: Step, boundary: Boundary, progress: RunProgress, bus: Bus, resumed: bool) -> Ending:
    emit, phase = bus.emit, bus.phase
    emit(events.TrainStart, resumed=resumed)
    boundary.settle({})

    while boundary.ending is None:
        before = progress.now
        if before.is_between_epochs:
            emit(events.EpochStart, epoch=before.epoch)

        sample_ids = step.draw()
        now = progress.now
        bus.pause_hooks_not_due(before, now)
        emit(events.StepStart, step=now.step, sample_ids=tuple(sample_ids.tolist()))

        with phase("data"):
            microbatches = step.load()
        with phase("forward_backward"):
            update = step.forward_backward(microbatches)

        if update.gradients.fault is None:
            emit(events.GradientsReady, **update.figures(), **update.controls())
        objection = update.decide()
        if objection is None:
            with phase("update"):
                update.apply()
            emit(events.WeightsUpdated, step=now.step, lr=update.lr, _edit=update.edit_weights)
        else:
            emit(events.UpdateSkipped, step=now.step, reason=objection)

        skipped, is_last = objection is not None, now.step >= now.total_steps
        scale = update.gradients.loss_scale
        emit(events.StepEnd, **update.figures(), loss_scale=scale, skipped=skipped, is_last=is_last)
        for epoch in range(before.epoch, now.epoch):
            emit(events.EpochEnd, epoch=epoch)
            if epoch + 1 < now.epoch or not now.is_between_epochs:  # the batch is in the next too
                emit(events.EpochStart, epoch=epoch + 1)

        boundary.settle(step.finish(update, skipped))
        bus.unpause_all()

    return boundary.ending
