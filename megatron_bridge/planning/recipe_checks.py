"""What is wrong between a recipe's sections, or between them and the job."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint.run_folder import read_status
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.config.sections.train import TrainConfig
from megatron_bridge.core.timeline import Timeline, unit_problems
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.planning import parallel_checks


def section_problems(sections: Mapping[str, Any], world_size: int) -> Iterator[str]:
    """Sections that are faulty in themselves are absent."""
    model, train, scheduler, parallel = map(
        sections.get, ("model", "train", "scheduler", "parallel")
    )
    mixed = list(unit_problems(train, scheduler)) if train and scheduler else []
    yield from mixed
    if train and scheduler and model and not train.train_epochs and not mixed:
        try:  # in epochs, the duration is known only once the data is read
            timeline = Timeline(train, model.seq_length, epoch_size=1)
            timeline.rate_lengths(scheduler, timeline.end()[0])
        except RecipeError as error:
            yield from error.problems
    if parallel:
        yield from parallel_checks.rank_problems(parallel, world_size)
    own = list(model.problems(parallel)) if isinstance(model, CustomModelConfig) else []
    yield from own
    if parallel and model and not own:
        yield from parallel_checks.model_problems(model, parallel)
        yield from parallel_checks.feature_problems(model, parallel)
    checks = sections.get("numeric_checks")
    if parallel and checks and checks.replica_hash_every and parallel.gathers_weights_late:
        yield (
            "numeric_checks.replica_hash_every: with parallel.shard=parameters or "
            "overlap_param_gather, ranks hold no replicas between steps. Remove it."
        )
    if parallel and train and not _has_trained_with(sections.get("run_dir"), train, parallel):
        yield from parallel_checks.batch_problems(train, parallel, world_size)


def _has_trained_with(run_dir: Path | None, train: TrainConfig, parallel: ParallelConfig) -> bool:
    """A run that comes back on another number of ranks keeps its batch, divisible or not."""

    def cut(train: TrainConfig, parallel: ParallelConfig) -> tuple[object, ...]:
        sizes = parallel.tp, parallel.cp, parallel.pp, parallel.vpp
        return train.batch_sizes, train.micro_batch_size, *sizes

    with suppress(InputError):
        if run_dir is not None and read_status(run_dir):
            before = Recipe.load(run_dir / "recipe.yaml")
            return cut(before.train, before.parallel) == cut(train, parallel)
    return False
