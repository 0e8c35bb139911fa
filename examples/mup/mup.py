"""μP, the maximal update parametrisation (Yang et al., 2022), for AdamW.

A learning rate that is tuned at one width then suits any other. Widen the model by adding heads:
with a fixed head size, the scale of attention needs no change.
"""

from collections.abc import Iterable

from pydantic import Field

from megatron_bridge import Hook, Recipe, Run, events

HIDDEN, OUTPUT = "decoder.layers.*.linear_*.weight", "output_layer.weight"


class MuP(Hook):
    """Scale the initial weights and the learning rates by the model's width."""

    base_width: int = Field(gt=0)
    """The `model.hidden_size` at which the recipe was tuned."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if recipe.model.tie_embeddings:
            yield "the output layer needs a scale of its own. Set model.tie_embeddings=false."

    def widening(self, run: Run) -> float:
        return run.recipe.model.hidden_size / self.base_width

    def on_model_built(self, event: events.ModelBuilt) -> None:
        # A resume loads its weights after this event.
        for pattern, power in (HIDDEN, 0.5), (OUTPUT, 1):
            for weight in event.run.parameters(pattern).values():
                weight.data /= self.widening(event.run) ** power

    def on_train_start(self, event: events.TrainStart) -> None:
        run, widening = event.run, self.widening(event.run)
        for pattern in HIDDEN, OUTPUT:
            run.request_lr_scale(1 / widening, pattern)
            # AdamW multiplies the decay by the rate, and their product should not change.
            run.request_weight_decay(run.recipe.optimizer.weight_decay * widening, pattern)
