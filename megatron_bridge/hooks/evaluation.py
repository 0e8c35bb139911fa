"""The hook that decides when to evaluate."""

from collections.abc import Iterable

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Interval, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run


class Evaluation(Hook):
    """Evaluate on the validation data periodically, and on validation and test data at the end."""

    every: Interval | None = Interval(1000)
    """The validation interval. With null, validate only at the last step."""
    samples: PositiveCount | None = None
    """The number of validation samples, spaced evenly over the split. By default, all of them."""
    at_start: bool = False
    """Also validate before the first step."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if not (recipe.data.has("valid") or recipe.data.has("test")):
            yield "there is nothing to evaluate on. Set data.valid or data.split."

    def validate_now(self, run: Run) -> None:
        """Request one validation."""
        if "valid" in run.split_sizes:
            run.request_eval(samples=self.samples)

    def on_train_start(self, event: events.TrainStart) -> None:
        if self.at_start and not event.resumed:
            self.validate_now(event.run)

    def on_step_end(self, event: events.StepEnd) -> None:
        if self.every is not None:
            self.validate_now(event.run)

    def on_last_step(self, event: events.LastStep) -> None:
        if event.state == "interrupted":  # time is short, and the run will go on
            return
        self.validate_now(event.run)
        if "test" in event.run.split_sizes:
            event.run.request_eval(split="test")
