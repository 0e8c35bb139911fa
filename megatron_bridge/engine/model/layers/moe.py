"""Megatron's mixture-of-experts (MoE) layer, with the experts computed by grouped GEMM."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels import compiled, eager, grouped
from megatron_bridge.engine.kernels.attention import to_device
from megatron_bridge.engine.model.layers.linear import ColumnParallelLinear, RowParallelLinear
from megatron_bridge.engine.model.layers.module_hooks import is_customized, wait_for_weights
from megatron_bridge.engine.model.layers.router import GeneralRouter

_LINEARS = {"linear_fc1": ColumnParallelLinear, "linear_fc2": RowParallelLinear}
_ROUTERS = TopKRouter, GeneralRouter


class Experts(SequentialMLP):  # type: ignore[misc]
    """Falls back to running the experts one by one if any is patched, quantised or hooked."""

    may_group = True
    """False if some rank cannot group, so that gradients are ready in one order on all ranks."""

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`rows` are sorted by expert, and `weights` has the router's weight for each."""
        self._wait_for_weights()
        if not self.are_grouped():
            return super().forward(rows, counts, weights)[0], None
        ends = counts.cumsum(0, dtype=torch.int32)
        if ends.device != rows.device:  # Megatron's dispatcher has moved the counts to the host
            ends = to_device(ends, rows.device)
        kernels = compiled if self.config.kernels.swiglu == "compiled" else eager
        gate_up = grouped.grouped_linear(rows.contiguous(), ends, self._weights("linear_fc1"))
        gated = kernels.weighted_swiglu(gate_up, weights)
        return grouped.grouped_linear(gated, ends, self._weights("linear_fc2")), None

    def are_grouped(self) -> bool:
        return (
            self.may_group
            and self.config.kernels.experts == "grouped"
            and all(map(_is_plain, self.local_experts))
            and all(grouped.can_group(self._weights(name)[0]) for name in _LINEARS)
        )

    def stack_weights(self) -> None:
        """Make the experts' weights adjacent in memory, for when DDP's buffer does not."""
        for name in _LINEARS:
            weights = self._weights(name)
            stacked = torch.stack([each.detach() for each in weights])
            for weight, values in zip(weights, stacked, strict=True):
                weight.data = values

    def _weights(self, name: str) -> list[Tensor]:
        return [expert._modules[name]._parameters["weight"] for expert in self.local_experts]

    def _wait_for_weights(self) -> None:
        """Waiting may start an all-gather, so the grouped and sequential paths use DDP's order."""
        for expert in reversed(self.local_experts):
            for module in expert.children():
                wait_for_weights(module)


def _is_plain(expert: torch.nn.Module) -> bool:
    if type(expert) is not MLP or is_customized(expert):
        return False
    for name, kind in _LINEARS.items():
        linear: Any = expert._modules[name]
        if is_customized(linear) or type(linear) is not kind or linear.quantized_matmul:
            return False
    return True


class MoE(MoELayer):  # type: ignore[misc]
    """Without expert parallelism it skips the dispatcher, which synchronizes with the device."""

    def __init__(self, config: TransformerConfig, submodules: MoESubmodules, **given: Any) -> None:
        super().__init__(config, submodules, pg_collection=given.get("pg_collection"))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        """Not compiled as a whole, which would gain little: its kernels are compiled singly."""
        is_patched = type(self.router) not in _ROUTERS or type(self.experts) is not Experts
        if self.ep_group.size() > 1 or is_patched:
            return super().forward(hidden_states, **options)
        shared = self.shared_experts_compute(hidden_states)
        probabilities, is_chosen = self.route(hidden_states)
        # From the routing map, since the probability of a chosen expert may have rounded to zero.
        chosen = is_chosen.float().topk(self.config.moe_router_topk, sorted=False).indices
        output = self._mix(hidden_states.flatten(0, 1), chosen, probabilities.gather(1, chosen))
        output = output.view(hidden_states.shape)
        return output if shared is None else output + shared, None

    def _mix(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group = self.experts.tp_group
        if group.size() > 1:  # each rank has some of the tokens, and a slice of every expert
            tokens, chosen, weights = (
                tensor_parallel.gather_from_sequence_parallel_region(each, group=group)
                for each in (tokens, chosen, weights)
            )
        routes = grouped.find_routes(chosen, self.config.num_moe_experts)
        is_compiled = self.config.kernels.swiglu == "compiled"
        rows, _ = self.experts(
            grouped.permute(tokens, routes, is_compiled),
            routes.counts,
            weights.flatten().gather(0, routes.choices),
        )
        mixed = grouped.unpermute(rows, routes, is_compiled)
        if group.size() > 1:
            mixed = tensor_parallel.reduce_scatter_to_sequence_parallel_region(mixed, group=group)
        return mixed


def experts_of(chunks: Iterable[torch.nn.Module]) -> list[Experts]:
    return [module for chunk in chunks for module in chunk.modules() if type(module) is Experts]


def decide_expert_grouping(
    modules: Iterable[tuple[str, torch.nn.Module]], watched: Iterable[str], world: World
) -> None:
    """Turn grouped GEMM off on all ranks for each layer where some rank cannot use it.

    A collective. `watched` names the modules whose outputs this rank's hooks receive in any step.
    """
    experts = {name: module for name, module in modules if type(module) is Experts}
    mine = {name for name, module in experts.items() if not module.are_grouped()}
    mine |= {name.partition(".experts.")[0] + ".experts" for name in watched if ".experts." in name}
    for name in experts.keys() & set(world.union(mine)):
        experts[name].may_group = False


@contextmanager
def experts_reversed(chunks: Iterable[torch.nn.Module]) -> Iterator[None]:
    """List experts in reverse: DDP fills its buffers backwards, and strides cannot be negative."""
    lists = [experts.local_experts._modules for experts in experts_of(chunks)]

    def reverse() -> None:
        for members in lists:
            for key in reversed(list(members)):
                members[key] = members.pop(key)

    reverse()
    try:
        yield
    finally:
        reverse()
