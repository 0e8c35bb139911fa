"""The recipe's `parallel` section."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import model_validator

from megatron_bridge.config.sections.base import Positive, Section
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.errors import refuse


class ParallelConfig(Section):
    """Data parallelism takes the ranks that `tp`, `cp` and `pp` leave."""

    tp: PositiveCount = 1
    """Tensor-parallel ranks, which split each matrix. It must divide the heads, the query groups
    and the FFN size."""
    pp: PositiveCount = 1
    """Pipeline stages, which split the layers. `pp` times `vpp` must divide the layers, unless
    `layers_per_chunk` is given."""
    vpp: PositiveCount = 1
    """Chunks of layers on each stage, for the interleaved schedule. Above 1 it needs a pipeline,
    and at least `pp` microbatches a step."""
    layers_per_chunk: tuple[Count, ...] | None = None
    """The layers in each of the `pp` times `vpp` chunks, in the model's order, in place of an even
    split. Only the last may have none."""
    cp: PositiveCount = 1
    """Context-parallel ranks, which split each row's tokens. Above 1, `seq_length` must be a
    multiple of twice this."""
    ep: PositiveCount = 1
    """Ranks that share out the experts. It must divide `num_experts`, and `cp` times the
    data-parallel ranks."""
    sequence_parallel: bool = False
    """Also split what lies between the matrices over the `tp` ranks. `seq_length` must then be a
    multiple of `cp` times `tp`."""
    shard: Literal["none", "optimizer", "gradients", "parameters"] = "optimizer"
    """What each data-parallel rank keeps only a share of: nothing, the optimizer's state, the
    gradients too, or the weights too. The last two use Megatron-FSDP, and do not go with `pp`."""
    overlap_grad_reduce: bool | None = None
    """Reduce gradients during the backward pass, for which every parameter must get one in every
    step. Unset, it is on unless a hook other than `lora` patches the model; FSDP always does it."""
    overlap_param_gather: bool | None = None
    """Gather updated weights during the next forward pass, so that a rank has current ones only
    during a pass. Unset, it is on only with `shard: parameters`, which always does it."""
    grad_reduce_in_fp32: bool = True
    """With false, gradients are kept and summed in the model's 16 bits. That halves them, and
    rounds differently in each layout."""
    distributed_timeout_minutes: Positive = 30.0
    """How long a rank waits for another before the job fails."""

    @property
    def replica_size(self) -> int:
        """How many ranks work on one microbatch."""
        return self.tp * self.cp * self.pp

    @property
    def fewest_ranks(self) -> int:
        """Any multiple of it will do. Experts are spread over the ranks of `cp` and of dp."""
        return self.tp * math.lcm(self.cp, self.ep) * self.pp

    def chunk_layers(self, num_layers: int) -> list[range]:
        """The layers of each chunk, in the model's order. Chunk `i` is on stage `i % pp`."""
        chunks = self.pp * self.vpp
        counts = self.layers_per_chunk or [num_layers // chunks] * chunks
        return list(
            itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0)))
        )

    @property
    def uses_fsdp(self) -> bool:
        return self.shard in ("gradients", "parameters")

    @property
    def gathers_weights_late(self) -> bool:
        """Whether a rank has current weights only during a pass."""
        return self.shard == "parameters" or bool(self.overlap_param_gather)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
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
