"""The recipe's `parallel` section: TP, PP, CP, EP, and ZeRO or FSDP sharding."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from megatron_bridge import limits
from megatron_bridge.config.sections.base import Positive, RankCount, Section
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.errors import refuse


class ParallelConfig(Section):
    """The data-parallel size is the number of ranks divided by `tp` times `cp` times `pp`."""

    tp: RankCount = 1
    """The tensor-parallel (TP) size, which splits each weight matrix. It must divide the number of
    attention heads, the number of query groups and the FFN size."""
    pp: RankCount = 1
    """The pipeline-parallel (PP) size: the number of stages. `pp` times `vpp` must divide the
    number of layers, unless `layers_per_chunk` is set."""
    vpp: PositiveCount = 1
    """The virtual pipeline size: model chunks per stage, for the interleaved 1F1B schedule. Above 1
    it needs `pp` above 1, and at least `pp` microbatches per step."""
    layers_per_chunk: tuple[Count, ...] | None = None
    """An uneven pipeline split: the number of layers in each of the `pp` times `vpp` chunks, in
    model order. Only the last may be 0."""
    cp: RankCount = 1
    """The context-parallel (CP) size, which splits each sequence. Above 1, `seq_length` must be a
    multiple of 2 times `cp`."""
    ep: RankCount = 1
    """The expert-parallel (EP) size, which distributes an MoE layer's experts. It must divide both
    `num_experts` and `cp` times the data-parallel size."""
    sequence_parallel: bool = False
    """Sequence parallelism: shard norm and dropout activations along the sequence, over the `tp`
    ranks. `seq_length` must be a multiple of `cp` times `tp`."""
    shard: Literal["none", "optimizer", "gradients", "parameters"] = "optimizer"
    """What is sharded across data-parallel ranks. `none` is DDP, `optimizer` is ZeRO-1 (the
    distributed optimizer), `gradients` is ZeRO-2, and `parameters` is ZeRO-3 (FSDP). ZeRO-2 and
    ZeRO-3 use Megatron-FSDP and cannot be combined with `pp`."""
    overlap_grad_reduce: bool | None = None
    """Overlap the gradient reduce-scatter or all-reduce with the backward pass. Every parameter
    must then get a gradient from every microbatch. By default it is on, unless a hook patches the
    model without `uses_all_parameters`, which `lora` passes. ZeRO-2 and ZeRO-3 always overlap."""
    overlap_param_gather: bool | None = None
    """Overlap the all-gather of updated weights with the next forward pass. A rank then has
    up-to-date weights only during a pass. It is off by default, but ZeRO-3 always overlaps."""
    grad_reduce_in_fp32: bool = True
    """Accumulate and reduce gradients in fp32. With false they use the model's 16-bit dtype, which
    halves their size but rounds differently in each layout."""
    distributed_timeout_minutes: Annotated[Positive, AfterValidator(limits.TIMEOUT)] = 30.0
    """The timeout of collectives: how long a rank waits for another before the job fails."""

    @property
    def replica_size(self) -> int:
        """How many ranks work on one microbatch."""
        return self.tp * self.cp * self.pp

    @property
    def fewest_ranks(self) -> int:
        """The smallest world size; any multiple also works. EP reuses the CP and DP ranks."""
        return self.tp * math.lcm(self.cp, self.ep) * self.pp

    def chunk_layers(self, num_layers: int) -> list[range]:
        """The layers of each chunk, in the model's order. Chunk `i` is on stage `i % pp`."""
        chunks = self.pp * self.vpp
        counts = self.layers_per_chunk or [num_layers // chunks] * chunks
        bounds = itertools.accumulate(counts, initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]

    @property
    def uses_fsdp(self) -> bool:
        return self.shard in ("gradients", "parameters")

    @property
    def gathers_weights_late(self) -> bool:
        """Whether a rank has up-to-date weights only during a forward or backward pass."""
        return self.shard == "parameters" or bool(self.overlap_param_gather)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        limits.RANKS.check(self.fewest_ranks, "tp x pp x cp x ep")
        limits.CHUNKS.check(self.pp * self.vpp, "pp x vpp")
        refuse(list(self._problems()))
        return self

    def _problems(self) -> Iterator[str]:
        if self.vpp > 1 and self.pp == 1:
            yield f"vpp ({self.vpp}) needs a pipeline. Set pp to 2 or more, or vpp to 1."
        counts, chunks = self.layers_per_chunk, self.pp * self.vpp
        if counts is not None and (len(counts) != chunks or 0 in counts[:-1]):
            yield (
                f"layers_per_chunk needs a count for each of the {chunks} chunks (pp x vpp), and "
                "only the last may be 0. Change it, or set it to null."
            )
        if self.uses_fsdp and self.pp > 1:
            yield (
                f"shard: {self.shard} sends data for every microbatch, so it does not go with a "
                "pipeline. Set pp to 1, or shard to optimizer."
            )
        if self.uses_fsdp and self.overlap_grad_reduce is False:
            yield f"shard: {self.shard} always overlaps. Remove overlap_grad_reduce."
        if self.shard == "parameters" and self.overlap_param_gather is False:
            yield "shard: parameters always overlaps. Remove overlap_param_gather."
        if self.shard == "none" and self.overlap_param_gather:
            yield "shard: none gathers no parameters. Remove overlap_param_gather."
        if self.overlap_param_gather and self.overlap_grad_reduce is False:
            yield "overlap_param_gather needs overlap_grad_reduce. Remove one of them."
