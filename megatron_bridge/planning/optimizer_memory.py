"""Estimates a rank's share of the state of optimizers other than AdamW."""

import re
from collections import defaultdict
from dataclasses import dataclass

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.core.matrices import BUCKET_ELEMENTS, FusedLayout, Matrix
from megatron_bridge.core.optimizer_plan import OptimizerPlan
from megatron_bridge.core.shapes import EMBEDDING, parameter_shapes

_FP32 = 4


@dataclass(frozen=True)
class OptimizerMemory:
    """In bytes, on the fullest rank of a stage."""

    state: int
    bucket: int
    """The whole weights and gradients of one bucket, and the buffers in which they travel."""


def optimizer_memory(
    plan: OptimizerPlan, recipe: Recipe, vocab_size: int, dp: int
) -> list[OptimizerMemory]:
    """By pipeline stage. It imports torch, to measure each class's state on meta tensors."""
    from megatron_bridge.engine.distributed.owners import choose_owners, fill_buckets
    from megatron_bridge.engine.optim.updaters.probe import state_bytes

    model, parallel = recipe.model, recipe.parallel
    is_gated = model.is_gated
    layout = FusedLayout(model.num_attention_heads, model.query_groups, model.head_size, is_gated)
    shapes = parameter_shapes(model, vocab_size)
    chunks = enumerate(parallel.chunk_layers(model.num_layers))
    stages = {layer: number % parallel.pp for number, layers in chunks for layer in layers}
    ranks = dp * parallel.cp * parallel.tp
    flat = [0.0] * parallel.pp
    whole: dict[int, dict[Matrix, int]] = defaultdict(dict)
    for name, settings in plan.settings(shapes, vocab_size).items():
        layer, choice = re.match(r"decoder\.layers\.(\d+)\.", name), settings.choice
        last = parallel.pp - 1
        stage = stages[int(layer[1])] if layer else 0 if name.startswith("embedding.") else last
        if not choice.is_elementwise:
            matrices = layout.split(name, shapes[name])
            whole[stage] |= {each: state_bytes(choice, each.shape) for each in matrices}
            continue
        holders = ranks
        if parallel.shard == "none":
            holders = parallel.tp * (parallel.ep if EXPERT.search(name) else 1)
        for each in {stage, last} if name == EMBEDDING and model.tie_embeddings else {stage}:
            flat[each] += state_bytes(choice, shapes[name]) / holders
    estimates = []
    for stage in range(parallel.pp):
        sizes, loads = whole[stage], defaultdict[int, int](int)
        owners = choose_owners(dict.fromkeys(sizes, 0), sizes, [0] * ranks)
        for matrix, owner in owners.items():
            loads[owner] += sizes[matrix]
        buckets = [b for each in fill_buckets(owners, BUCKET_ELEMENTS).values() for b in each]
        largest = max((sum(each.size for each in bucket) for bucket in buckets), default=0)
        in_flight = min(2 * largest, BUCKET_ELEMENTS) if ranks > 1 else 0
        state = round(flat[stage]) + max(loads.values(), default=0)
        estimates.append(OptimizerMemory(state, 2 * _FP32 * (largest + in_flight)))
    return estimates
