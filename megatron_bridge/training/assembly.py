"""Builds one rank's model, optimizer and pipeline, letting the hooks have their say."""

import functools

from megatron_bridge.config.errors import InputError
from megatron_bridge.core import events
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.optimizer import Optimizer
from megatron_bridge.engine.pipeline import Pipeline
from megatron_bridge.models.build import build_model
from megatron_bridge.training.run import RunState


def assemble(run: RunState) -> None:
    recipe, world, engine = run.recipe, run.world, run.engine
    precision = _agree_on_precision(run)
    engine.model = model = build_model(recipe, run.plan.vocab_size, precision.dtype, world)
    patch = functools.partial(model.patch, seed=recipe.seed)
    run.bus.emit(events.ModelBuilt, _freeze=model.freeze, _patch=patch)
    model.finish_edits()
    lengths = run.plan.timeline.rate_lengths(recipe.scheduler, run.progress.total_steps)
    engine.optimizer = Optimizer(model, recipe, precision, lengths, world)
    shape = recipe.train.micro_batch_size, recipe.model.seq_length
    engine.pipeline = Pipeline(model, engine.optimizer, world, shape)


def _agree_on_precision(run: RunState) -> Precision:
    mine: list[Precision] = []
    run.bus.emit(events.Setup, _set_precision=mine.append)
    asked = list(dict.fromkeys(each for rank in run.world.gather_objects(mine) for each in rank))
    if len(asked) > 1:
        raise InputError(f"hooks ask for two precisions ({asked[0]}, and {asked[1]}). Keep one.")
    return asked[0] if asked else Precision()
