"""A hook with a value for each weight, which the run shards, saves and reshards for it."""

import torch

from megatron_bridge import Hook, events


class Interpolation(Hook):
    """Also evaluate the weights that lie between those at the start and the live ones.

    In fine-tuning, that shows how much of the gain is left if the model moves less far.
    """

    share: float = 0.5
    """0 gives the starting weights, and 1 the live ones."""

    def on_train_start(self, event: events.TrainStart) -> None:
        # After a resume these exist already, with the values in the checkpoint.
        event.run.parameter_state("start", initial="weights")
        event.run.parameter_state("between")

    def on_eval_start(self, event: events.EvalStart) -> None:
        run = event.run
        start, between = run.parameter_state("start"), run.parameter_state("between")
        # Which elements a rank holds depends on the layout, so work element by element.
        for name, live in start.weights.items():
            between[name].copy_(torch.lerp(start[name], live, self.share))
            if live.numel():
                run.log("largest_move", (live - start[name]).abs().max(), reduce="max")
        run.request_eval(split=event.split, samples=event.samples, weights="between")
