"""Builds one rank's model, optimizer and pipeline, letting the hooks have their say."""

import functools
from collections.abc import Container
from contextlib import nullcontext

import torch

from megatron_bridge.core import events
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine import low_precision
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.model.kernels_in_use import kernels_in_use
from megatron_bridge.engine.model.layers.moe import decide_expert_grouping
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.optimizer import Optimizer
from megatron_bridge.engine.pipeline import Pipeline
from megatron_bridge.errors import InputError
from megatron_bridge.losses.terms import Term
from megatron_bridge.models.build import build_model
from megatron_bridge.models.initial_weights import (
    LazyInit,
    initial_box,
    initialise,
    threads_for_drawing,
)
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.module_outputs import watched_modules
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.restoring import on_all_ranks
from megatron_bridge.training.state.starting_weights import PretrainedSource, StartingWeights


def assemble(
    run: RunState,
    source: StartingWeights | None,
    trained: Container[str] = (),
    *,
    resuming: bool = False,
) -> None:
    """No hook can freeze the parameters in `trained`. After `resuming`, load every weight."""
    recipe, world, engine = run.recipe, run.world, run.engine
    precision = _agree_on_precision(run)
    low_precision.check(precision, recipe, world)
    blank = isinstance(source, PretrainedSource)
    threads = threads_for_drawing(world)
    draw = functools.partial(initialise, config=recipe.model, seed=recipe.seed, threads=threads)
    # A loss term's `setup` comes before the load, and may read the master weights.
    defers = resuming and all(type(t).setup is Term.setup for t in run.plan.loss.terms.values())
    deferred = LazyInit(draw)
    model = build_model(
        recipe,
        run.plan.vocab_size,
        precision,
        world,
        blank=blank,
        draw=deferred.defer if defers else draw,
    )
    engine.model, is_deferred = model, bool(model.deferred_parameters)
    model.deferred_parameters.fill = lambda shard: _fill_deferred(
        run, source, shard, shard.parameter, 0, threads
    )
    engine.quantization = low_precision.quantize(model, precision, recipe, world, engine.exposed)
    if source is not None:
        source.load_new_weights()
    world.reseed(derive_seed(recipe.seed, "model built"))
    with deferred if defers else nullcontext():
        run.bus.emit(events.ModelBuilt, _model=model)
    deferred.finish({id(shard.parameter) for shard in model.shards})
    model.finish_edits(trained)
    if source is not None:
        source.load_new_weights()
    engine.quantization.finish_weights()
    engine.optimizer = Optimizer(model, recipe, precision, world)
    engine.optimizer.expose(engine.exposed)
    if is_deferred and not defers:
        on_all_ranks(run, functools.partial(_fill_shares, run, source, threads))
    if source is not None:
        source.finish()
    if is_deferred:
        model.deferred_parameters.clear()
        engine.optimizer.publish_weights()
    decide_expert_grouping(model.modules(), watched_modules(run), world)
    engine.kernels = kernels_in_use(model, recipe, world)
    if recipe.compile:
        model.compile_layers()
    shape = recipe.train.micro_batch_size, recipe.model.seq_length
    engine.pipeline = Pipeline(model, engine.optimizer, world, shape)
    run.go_to(run.progress)
    on_all_ranks(run, functools.partial(_set_up_loss, run))


def _fill_shares(run: RunState, source: StartingWeights | None, threads: int) -> None:
    """Each rank makes or reads only the elements that it keeps."""
    optimizer = run.engine.optimizer
    for share in (*optimizer.slots, *optimizer.frozen):
        if shard := run.engine.model.deferred_parameters.get(id(share.shard.parameter)):
            values = share.master if isinstance(share, OptimizerSlice) else share.live
            _fill_deferred(run, source, shard, values, share.start, threads)


def _fill_deferred(
    run: RunState,
    source: StartingWeights | None,
    shard: Shard,
    values: torch.Tensor,
    start: int,
    threads: int,
) -> None:
    values.detach().zero_()  # the vocabulary's padding stays so
    if source is None or not source.fill(shard, values, start):
        model, seed = run.recipe.model, run.recipe.seed
        for piece in Span.of_shard(shard.name, shard, values, start).pieces():
            box = initial_box(shard.name, piece.offset, piece.view.shape, model, seed, threads)
            piece.view.copy_(box.to(shard.parameter.dtype))  # rounded, as in any other layout


def _set_up_loss(run: RunState) -> None:
    is_last_stage = run.world.ranks.pp_rank == run.world.ranks.pp_size - 1
    for name, term in run.plan.loss.terms.items() if is_last_stage else ():
        run.world.reseed(derive_seed(run.recipe.seed, "loss", name))
        try:
            term.setup(HookRun(run))
        except InputError as error:
            raise InputError(f"loss.terms.{name}: {error}") from None


def _agree_on_precision(run: RunState) -> Precision:
    mine: list[Precision] = []
    run.bus.emit(events.Setup, _set_precision=mine.append)
    asked = list(dict.fromkeys(each for rank in run.world.gather_objects(mine) for each in rank))
    if len(asked) > 1:
        raise InputError(f"hooks ask for two precisions ({asked[0]}, and {asked[1]}). Keep one.")
    return asked[0] if asked else Precision()
