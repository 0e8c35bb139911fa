"""Data parallelism on Megatron's DDP: plain replicas, or ZeRO-1 (the distributed optimizer).

Replicas all-reduce the gradients. ZeRO-1 reduce-scatters them, updates one slice of the fp32 master
weights on each rank, and all-gathers the weights. ZeRO-2 and ZeRO-3 are in `fsdp`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fp8_utils import is_float8tensor

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.engine.distributed.shards import Shard, replica_group
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.gradient_buffers import accumulate_in_place
from megatron_bridge.engine.model.layers.linear import weights_of
from megatron_bridge.engine.model.layers.moe import experts_of, experts_reversed
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import RecipeError


@dataclass(frozen=True, eq=False)
class ParamSlice:
    """The contiguous range of a flattened shard that this rank loads from a checkpoint."""

    shard: Shard
    start: int
    live: torch.Tensor
    """The values that the model computes with."""
    is_copy: bool
    """Whether another rank has the same elements, and is the one to count and to save them."""

    @classmethod
    def whole(cls, shard: Shard, groups: Any) -> "ParamSlice":
        is_copy = shard.is_copy or replica_group(shard.name, groups).rank() > 0
        return cls(shard, 0, shard.parameter.detach().view(-1), is_copy)


@dataclass(frozen=True, eq=False)
class OptimizerSlice(ParamSlice):
    """A slice that this rank's optimizer updates."""

    master: torch.Tensor
    """The fp32 master weights. Their `grad` is the reduced gradient; `main_grad` is not."""


def without_padding(values: torch.Tensor, part: ParamSlice) -> torch.Tensor:
    """Cuts off the padding of the vocabulary, which fills a parameter's last rows."""
    shaped = torch.empty(part.shard.parameter.shape, device="meta")
    unpadded = sum(view.numel() for _, view in part.shard.views(shaped))
    return values[: max(0, unpadded - part.start)]


class DataParallel:
    """ZeRO-1, or `shard: optimizer`: each rank has all the weights, and updates a slice of them."""

    shards_optimizer = True

    def __init__(self, model: Model, parallel: ParallelConfig, world: World) -> None:
        self._model, self._parallel, self._world = model, parallel, world
        self._shards = {id(shard.parameter): shard for shard in model.shards}
        self.replicas = self._wrap()

    def shard_of(self, parameter: torch.Tensor) -> Shard:
        """The shard of a parameter from one of the optimizer's parameter groups."""
        return self._shards[id(parameter)]

    def slots(self, part: Any) -> Iterator[OptimizerSlice]:
        """The slices that `part`, one of Megatron's chained optimizers, updates on this rank."""
        if part.is_stub_optimizer:
            return
        # Not `model_param_group_index_map`: on 0.16.1 it pairs the wrong tensors when dtypes mix.
        for parameters, masters in zip(
            part.model_fp32_groups + part.model_float16_groups,
            part.shard_fp32_groups + part.shard_fp32_from_float16_groups,
            strict=True,
        ):
            for parameter, master in zip(parameters, masters, strict=True):
                shard = self.shard_of(parameter)
                start = part._get_model_param_range_map(parameter)["param"].start
                live = master.detach()  # a quantised weight has no flat view; `publish` sets it
                if not is_float8tensor(parameter):
                    live = parameter.detach().view(-1)[start : start + len(master)]
                yield OptimizerSlice(shard, start, live, shard.is_copy, master)

    def frozen(self) -> Iterator[ParamSlice]:
        return (ParamSlice.whole(shard, self._world.groups) for shard in self._frozen_shards())

    def prepare_gradients(self, megatron: Any) -> None:
        megatron.prepare_grads()

    def finish_gathering(self) -> None:
        """Wait for all-gathers in flight, before a slice's `live` values change. A collective."""

    def publish(self) -> None:
        """All-gather the weights after the slices' `live` values have changed. A collective."""
        for replica in self.replicas:
            replica.start_param_sync(force_sync=True)

    def close(self) -> None:
        """Autograd's nodes hold DDP from C++, in cycles that the collector cannot see."""
        for replica in self.replicas:
            vars(replica).clear()
            # After an error, a schedule's `no_sync` still looks at these as it unwinds.
            vars(replica).update(bucket_groups=[], expert_parallel_bucket_groups=[])

    def _size_on_a_rank(self, names: Iterable[str]) -> int:
        """An estimate that is the same on all ranks, since they must all build the same buckets."""
        ranks = self._world.ranks
        sizes = (
            math.prod(self._model.shapes[n]) // (ranks.ep_size if EXPERT.search(n) else 1)
            for n in names
        )
        return sum(sizes) // (ranks.tp_size * ranks.pp_size)

    def _frozen_shards(self) -> Iterator[Shard]:
        return (shard for shard in self._model.shards if not shard.parameter.requires_grad)

    def _wrap(self) -> list[Any]:
        model, parallel = self._model, self._parallel
        overlap = parallel.overlap_grad_reduce
        if overlap is None:  # it needs a gradient for every parameter, which a patch may not give
            overlap = model.uses_all_parameters
        if parallel.overlap_param_gather and not overlap:
            raise RecipeError(
                "parallel.overlap_param_gather: it needs overlap_grad_reduce, which a patch has "
                "switched off. Remove it or, if every parameter is always used, set both."
            )
        replicas = self._world.groups.dp_cp.size()
        overlap = overlap and replicas > 1
        trained = self._size_on_a_rank(model.trainable_names)
        config = DistributedDataParallelConfig(
            use_distributed_optimizer=self.shards_optimizer,
            # Megatron's own size would put a small model into one bucket, with nothing to overlap.
            bucket_size=min(max(40_000_000, 1_000_000 * replicas), trained // 4 + 1),
            grad_reduce_in_fp32=parallel.grad_reduce_in_fp32,
            fp8_param_gather=model.config.fp8_param,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap and bool(parallel.overlap_param_gather),
        )
        is_local = model.config.transformer_impl == "local"  # Transformer Engine fuses it itself
        if is_local and model.kernels.weight_gradients == "in_place":
            self._gradient_nodes = accumulate_in_place(weights_of(model.chunks))
        for experts in experts_of(model.chunks):
            is_trained = any(each.requires_grad for each in experts.parameters())
            if experts.are_grouped() and not (is_trained and self.shards_optimizer):
                experts.stack_weights()  # DDP's buffer has only the weights that it all-gathers
        with experts_reversed(model.chunks):
            wrapped = [
                # A later chunk's reduction overlaps with the earlier chunks' backward passes.
                DistributedDataParallel(model.config, config, chunk, disable_bucketing=index > 0)
                for index, chunk in enumerate(model.chunks)
            ]
        if overlap:
            for replica in wrapped:
                _OrderedReductions(replica.bucket_groups)
                _OrderedReductions(replica.expert_parallel_bucket_groups)
        return wrapped


class Replicated(DataParallel):
    """Plain DDP, for `shard: none` or a single replica: each rank updates all of its weights."""

    shards_optimizer = False

    def __init__(self, model: Model, parallel: ParallelConfig, world: World) -> None:
        super().__init__(model, parallel, world)
        self._gradients: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []

    def slots(self, part: Any) -> Iterator[OptimizerSlice]:
        halves = zip(
            (each for group in getattr(part, "fp32_from_float16_groups", ()) for each in group),
            (each for group in getattr(part, "float16_groups", ()) for each in group),
            strict=True,
        )
        parameters = {id(master): parameter for master, parameter in halves}
        for whole, master in flat_parameters(part.optimizer, lambda each: each):
            parameter = parameters.get(id(whole), whole)
            source = "main_grad" if parameter is whole else "grad"
            self._gradients.append((master, functools.partial(getattr, whole, source)))
            param_slice = ParamSlice.whole(self.shard_of(parameter), self._world.groups)
            yield OptimizerSlice(**vars(param_slice), master=master)

    def prepare_gradients(self, megatron: Any) -> None:
        megatron.prepare_grads()
        for master, gradient in self._gradients:
            master.grad = gradient().view(-1)

    def publish(self) -> None:
        pass


def flat_parameters(
    optimizer: torch.optim.Optimizer | None, values: Callable[[Any], torch.Tensor]
) -> list[tuple[Any, torch.Tensor]]:
    """Each parameter with a flat view of its `values`, like a slice under ZeRO-1."""
    groups = [] if optimizer is None else optimizer.param_groups
    views = ((p, values(p).detach().view(-1)) for group in groups for p in group["params"])
    return [(parameter, view) for parameter, view in views if len(view)]


class _OrderedReductions:
    """Makes each bucket's gradient reduction wait for the buckets before it.

    Megatron reduces a bucket as soon as it is ready. A rank that runs its experts one by one fills
    its buckets in a different order than a rank that groups them, so collectives would mismatch.
    """

    def __init__(self, groups: Sequence[Any]) -> None:
        self._groups = groups
        self._starts = [group.start_grad_sync for group in groups]
        self._waiting: set[int] = set()
        for index, group in enumerate(groups):
            group.start_grad_sync = functools.partial(self._start, index)

    def _start(self, index: int, **options: Any) -> None:
        if self._groups[index].is_first_batch:  # Megatron then starts them all at the end, in order
            self._starts[index](**options)
            return
        self._waiting.add(index)
        while index in self._waiting and self._has_turn(index):
            self._waiting.remove(index)
            self._starts[index](**options)
            index += 1

    def _has_turn(self, index: int) -> bool:
        return index == 0 or self._groups[index - 1].grad_reduce_handle is not None
