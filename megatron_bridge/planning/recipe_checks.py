"""Checks across a recipe's sections: the schedule, the parallel layout and the batch size."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_bridge import limits
from megatron_bridge.checkpoint.listing import manifests_newest_first
from megatron_bridge.checkpoint.parts import open_checkpoint
from megatron_bridge.checkpoint.run_folder import read_status
from megatron_bridge.config.sections.base import keys_given
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.config.sections.scheduler import SchedulerConfig
from megatron_bridge.config.sections.train import DURATIONS, TrainConfig
from megatron_bridge.config.stored import read_stored_values
from megatron_bridge.core.timeline import Timeline, unit_problems
from megatron_bridge.data.sources.checks import pair_problems
from megatron_bridge.errors import RecipeError
from megatron_bridge.storage.locations import Location, locate
from megatron_bridge.storage.object_store import suppress_unless_outage


def section_problems(sections: Mapping[str, Any], world_size: int) -> Iterator[str]:
    """`sections` lacks any section that failed its own validation."""
    model, parallel = sections.get("model"), sections.get("parallel")
    train, scheduler = sections.get("train"), sections.get("scheduler")
    mixed = list(unit_problems(train, scheduler)) if train and scheduler else []
    yield from mixed
    trunk = sections.get("branch_from")
    depends_on_trunk = trunk and train and train.train_iters is None
    if train and scheduler and model and not (train.train_epochs or mixed or depends_on_trunk):
        try:  # in epochs, the duration is known only once the data is read
            rows = sections["data"].rows_per_sample if "data" in sections else 1
            check_duration(Timeline(train, rows * model.seq_length, epoch_size=1), scheduler)
        except RecipeError as error:
            yield from error.problems
    if parallel:
        yield from _rank_problems(parallel, world_size)
    own = list(model.problems(parallel)) if isinstance(model, CustomModelConfig) else []
    yield from own
    if parallel and model and not own:
        yield from _model_problems(model, parallel)
        yield from _feature_problems(model, parallel)
    if model and "data" in sections and sections["data"].pairs:
        yield from pair_problems(sections["data"], model)
    checks = sections.get("numeric_checks")
    if parallel and checks and checks.replica_hash_every and parallel.gathers_weights_late:
        yield (
            "numeric_checks.replica_hash_every: with parallel.shard=parameters or "
            "overlap_param_gather, ranks hold no replicas between steps. Remove it."
        )
    home = sections.get("remote_dir") or sections.get("run_dir")
    if parallel and train:
        problems = list(_batch_problems(train, parallel, world_size))
        if problems and not _has_trained_with(home, trunk, train, parallel):
            yield from problems


def check_duration(timeline: Timeline, scheduler: SchedulerConfig) -> None:
    """Raise if the run is too long, or if the learning-rate schedule does not fit in it."""
    steps, samples = timeline.end()
    key = f"train.{keys_given(timeline.train, *DURATIONS)[0]}"
    limits.SAMPLES.check(timeline.target_samples or samples, key)
    timeline.lr_schedule_lengths(scheduler, steps)


def _has_trained_with(
    run_dir: Location | None, trunk: Location | None, train: TrainConfig, parallel: ParallelConfig
) -> bool:
    """A resume or a branch on another number of ranks keeps its batch size, divisible or not."""

    def batch_layout(train: TrainConfig, parallel: ParallelConfig) -> tuple[object, ...]:
        sizes = parallel.tp, parallel.cp, parallel.pp, parallel.vpp
        return train.batch_sizes, train.micro_batch_size, *sizes

    def fits(stored: Mapping[str, Any]) -> bool:
        before = TrainConfig.model_validate(stored["train"])
        layout = ParallelConfig.model_validate(stored["parallel"])
        return batch_layout(before, layout) == batch_layout(train, parallel)

    if run_dir is None:
        return False
    run_dir = locate(run_dir)
    with suppress_unless_outage(ValueError, LookupError):
        if read_status(run_dir) and fits(read_stored_values(run_dir)):
            return True
    with suppress_unless_outage(ValueError, LookupError):
        if own := next(manifests_newest_first(run_dir), None):
            return fits(own.recipe)
        return trunk is not None and fits(open_checkpoint(trunk)[1].recipe)
    return False


def _model_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    stages = parallel.pp * parallel.vpp
    if parallel.layers_per_chunk is not None:
        if (total := sum(parallel.layers_per_chunk)) != model.num_layers:
            yield (
                f"parallel.layers_per_chunk: it adds up to {total}, and the model has "
                f"{model.num_layers} layers. Change one of them."
            )
    elif model.num_layers % stages:
        yield (
            f"model.num_layers: {model.num_layers} layers do not divide into {stages} stages "
            f"(parallel.pp {parallel.pp} x parallel.vpp {parallel.vpp}). "
            f"Use a multiple of {stages}, or change the stages."
        )
    sizes = {"num_attention_heads": model.num_attention_heads, "ffn_hidden_size": model.ffn_size}
    if model.num_attention_heads % parallel.tp == 0:
        sizes["num_query_groups"] = model.query_groups
    if model.moe is not None:
        for key in keys_given(model.moe, "ffn_hidden_size", "shared_expert_intermediate_size"):
            sizes[f"moe.{key}"] = getattr(model.moe, key)
    yield from _sequence_problems(model.seq_length, parallel)
    for key, size in sizes.items():
        if size % parallel.tp:
            yield (
                f"model.{key}: {size} does not divide among parallel.tp ({parallel.tp}) ranks. "
                f"Use a multiple of {parallel.tp}, or change parallel.tp."
            )


def _feature_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    """Features that only the built-in families, or only some of them, support."""
    if type(model) is CustomModelConfig:
        asked = {
            "parallel.cp": parallel.cp > 1,
            "parallel.layers_per_chunk": parallel.layers_per_chunk,
            "parallel.sequence_parallel": parallel.sequence_parallel,
            "parallel.shard": parallel.uses_fsdp,
            "parallel.overlap_param_gather": parallel.overlap_param_gather,
        }
        for key, is_set in asked.items():
            if is_set:
                yield f"{key}: this setting is for the built-in families. Remove it."
    if model.moe is not None and not model.has_swiglu:
        yield "model.moe: experts are for the llama family and others with SwiGLU. Remove it."
    elif model.moe is not None and model.has_mlp_bias:
        yield "model.moe: experts have no biases. Remove it, or change model.add_bias_linear."
    if model.moe is None and parallel.ep > 1:
        yield "parallel.ep: this model has no experts. Set model.moe.num_experts, or ep to 1."
    if model.moe is not None and model.moe.num_experts % parallel.ep:
        yield (
            f"model.moe.num_experts: {model.moe.num_experts} does not divide among parallel.ep "
            f"({parallel.ep}) ranks. Use a multiple of {parallel.ep}, or change parallel.ep."
        )
    if model.moe is not None and parallel.tp > 1 and not parallel.sequence_parallel:
        yield "model.moe: with parallel.tp, experts need parallel.sequence_parallel=true. Set it."


def _sequence_problems(length: int, parallel: ParallelConfig) -> Iterator[str]:
    tp = parallel.tp if parallel.sequence_parallel else 1
    multiple = parallel.cp * math.lcm(2 if parallel.cp > 1 else 1, tp)
    if length % multiple:
        ways = []
        if parallel.cp > 1:
            ways.append(f"parallel.cp ({parallel.cp}) ranks, two slices each")
        if tp > 1:
            ways.append(f"parallel.tp ({tp}) ranks, for sequence_parallel")
        yield (
            f"model.seq_length: {length} does not divide among {', and '.join(ways)}. "
            f"Use a multiple of {multiple}."
        )


def _rank_problems(parallel: ParallelConfig, world_size: int) -> Iterator[str]:
    if world_size % (fewest := parallel.fewest_ranks):
        sizes = {key: getattr(parallel, key) for key in ("tp", "pp", "cp", "ep")}
        sizes = {key: size for key, size in sizes.items() if size > 1 or key in ("tp", "pp")}
        yield (
            f"parallel: {' x '.join(f'{key} {size}' for key, size in sizes.items())} needs a "
            f"multiple of {fewest} ranks, but the job has {world_size}. "
            f"Start it with --nproc {fewest}, or lower {' or '.join(sizes)}."
        )


def _batch_problems(train: TrainConfig, parallel: ParallelConfig, world_size: int) -> Iterator[str]:
    dp = max(1, world_size // parallel.replica_size)
    unit = train.micro_batch_size * dp
    for size in dict.fromkeys(train.batch_sizes.values()):
        if size % unit:
            yield (
                f"train.global_batch_size: {size} is not a multiple of train.micro_batch_size "
                f"({train.micro_batch_size}) x data-parallel ranks ({dp}). "
                f"Use a multiple of {unit}, or change train.micro_batch_size."
            )
        elif parallel.vpp > 1 and size // unit < parallel.pp:
            yield (
                f"train.global_batch_size: the interleaved schedule needs {parallel.pp} "
                f"microbatches a step (parallel.pp), but {size} samples make {size // unit}. "
                f"Use {unit * parallel.pp} or more, or lower train.micro_batch_size."
            )
