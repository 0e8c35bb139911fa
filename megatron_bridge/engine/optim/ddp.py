"""Megatron's DDP, and which elements of the model each data-parallel rank looks after."""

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
    """The run of a flattened shard that this rank loads."""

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
    """A share that this rank updates."""

    master: torch.Tensor
    """In fp32. Its `grad` is the reduced gradient, which `parameter.main_grad` is not."""
    adam_state: dict[str, torch.Tensor]
    """Empty until the first update."""


class DataParallel:
    """For `shard: optimizer`: each rank has the whole weights, and updates a part of them."""

    shards_optimizer = True

    def __init__(self, model: Model, parallel: ParallelConfig, world: World) -> None:
        self._model, self._parallel, self._world = model, parallel, world
        self._shards = {id(shard.parameter): shard for shard in model.shards}
        self.replicas = self._wrap()

    def shard_of(self, parameter: torch.Tensor) -> Shard:
        """Of a parameter as the optimizer finds it."""
        return self._shards[id(parameter)]

    def slots(self, part: Any) -> Iterator[OptimizerSlice]:
        """Those of one of Megatron's optimizers."""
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
                yield OptimizerSlice(
                    shard, start, live, shard.is_copy, master, part.optimizer.state[master]
                )

    def frozen(self) -> Iterator[ParamSlice]:
        return (ParamSlice.whole(shard, self._world.groups) for shard in self._frozen_shards())

    def prepare_gradients(self, megatron: Any) -> None:
        megatron.prepare_grads()

    def finish_gathering(self) -> None:
        """Before the shares' live values change. A collective."""

    def publish(self) -> None:
        """After they have changed. A collective."""
        for replica in self.replicas:
            replica.start_param_sync(force_sync=True)

    def close(self) -> None:
        """Autograd's nodes hold DDP from C++, in cycles that the collector cannot see."""
        for replica in self.replicas:
            vars(replica).clear()
            # After an error, a schedule's `no_sync` still looks at these as it unwinds.
            vars(replica).update(bucket_groups=[], expert_parallel_bucket_groups=[])

    def _size_on_a_rank(self, names: Iterable[str]) -> int:
        """Roughly, but alike on all: ranks with other experts must still cut the same buckets."""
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
        overlap &= replicas > 1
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
        # Transformer Engine has its own way.
        if (
            model.config.transformer_impl == "local"
            and model.kernels.weight_gradients == "in_place"
        ):
            self._gradient_nodes = accumulate_in_place(weights_of(model.chunks))
        for experts in experts_of(model.chunks):
            is_trained = any(each.requires_grad for each in experts.parameters())
            if experts.are_grouped() and not (is_trained and self.shards_optimizer):
                experts.stack_weights()  # DDP keeps only the weights that it has to gather
        with experts_reversed(model.chunks):
            wrapped = [
                # A later chunk's reduction hides behind the backward passes of the earlier ones.
                DistributedDataParallel(model.config, config, chunk, disable_bucketing=index > 0)
                for index, chunk in enumerate(model.chunks)
            ]
        if overlap:
            for replica in wrapped:
                InOrder(replica.bucket_groups)
                InOrder(replica.expert_parallel_bucket_groups)
        return wrapped


class Replicated(DataParallel):
    """For `shard: none`, or a single replica: each rank updates all of its weights."""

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
        for whole, master in flatten_parameters(part.optimizer, lambda each: each):
            parameter = parameters.get(id(whole), whole)
            source = "main_grad" if parameter is whole else "grad"
            self._gradients.append((master, functools.partial(getattr, whole, source)))
            share = ParamSlice.whole(self.shard_of(parameter), self._world.groups)
            yield OptimizerSlice(
                **vars(share), master=master, adam_state=part.optimizer.state[master]
            )

    def prepare_gradients(self, megatron: Any) -> None:
        megatron.prepare_grads()
        for master, gradient in self._gradients:
            master.grad = gradient().view(-1)

    def publish(self) -> None:
        pass


def flatten_parameters(
    optimizer: torch.optim.Optimizer | None, values: Callable[[Any], torch.Tensor]
) -> list[tuple[Any, torch.Tensor]]:
    """Have Adam work on a flat view of each parameter's `values`, as it does under sharding."""
    pairs = []
    for group in optimizer.param_groups if optimizer is not None else ():
        views = ((each, values(each).detach().view(-1)) for each in group["params"])
        held = [(each, view) for each, view in views if len(view)]
        group["params"] = [view for _, view in held]
        pairs += held
    return pairs


class InOrder:
    """Megatron reduces each bucket once its gradients are ready, whichever comes first.

    A rank whose experts run one after another finishes its buckets in another order than one that
    groups them, and their collectives would pair up wrongly. So a bucket waits for those before it.
    """

    def __init__(self, groups: Sequence[Any]) -> None:
        self._groups, self._starts = groups, [group.start_grad_sync for group in groups]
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
