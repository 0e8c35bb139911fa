"""Whether a model and a batch can be cut the way that `parallel` asks."""

from collections.abc import Iterator

from megatron_bridge.config.model import ModelConfig
from megatron_bridge.config.sections import ParallelConfig, TrainConfig


def model_problems(model: ModelConfig, parallel: ParallelConfig) -> Iterator[str]:
    stages = parallel.pp * parallel.vpp
    if model.num_layers % stages:
        yield (
            f"model.num_layers: {model.num_layers} layers do not divide into {stages} stages "
            f"(parallel.pp {parallel.pp} x parallel.vpp {parallel.vpp}). "
            f"Use a multiple of {stages}, or change the stages."
        )
    sizes = {"num_attention_heads": model.num_attention_heads, "ffn_hidden_size": model.ffn_size}
    if model.num_attention_heads % parallel.tp == 0:
        sizes["num_query_groups"] = model.query_groups
    for key, size in sizes.items():
        if size % parallel.tp:
            yield (
                f"model.{key}: {size} does not divide among parallel.tp ({parallel.tp}) ranks. "
                f"Use a multiple of {parallel.tp}, or change parallel.tp."
            )


def rank_problems(parallel: ParallelConfig, world_size: int) -> Iterator[str]:
    replica = parallel.tp * parallel.pp
    if world_size % replica:
        yield (
            f"parallel: tp {parallel.tp} x pp {parallel.pp} needs a multiple of {replica} ranks, "
            f"but the job has {world_size}. Start it with --nproc {replica}, or lower tp or pp."
        )


def batch_problems(train: TrainConfig, parallel: ParallelConfig, world_size: int) -> Iterator[str]:
    dp = max(1, world_size // (parallel.tp * parallel.pp))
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
