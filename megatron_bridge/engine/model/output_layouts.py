"""How ranks split a module's output, and how to get from their parts to the whole and back."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.distributed.context_parallel import my_slices, whole_rows
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.model.patching import is_in_split_module

_SPLIT_BY_FEATURES = (
    *("linear_qkv", "core_attention", "linear_fc1"),
    *("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"),
)
_ROW_PARALLEL = ("linear_proj", "linear_fc2")


@dataclass(frozen=True)
class OutputLayout:
    groups: Any
    seq_length: int
    splits_tokens: bool
    sample_axis: int
    is_transposed: bool
    """Whether the module returns its samples on the other axis, in this layout alone."""
    may_return_bias: bool
    """Megatron leaves it to the caller to add a bias."""
    feature_blocks: int
    """The number of blocks of features that tensor parallelism splits, such as gate and up."""
    problem: str | None
    """Why the whole output cannot be had as a row for each token."""

    @classmethod
    def of(cls, name: str, module: torch.nn.Module, model: Model, length: int) -> "OutputLayout":
        is_megatron = getattr(model.chunks[0], "is_megatron", True)
        is_table = name.startswith("embedding.") and "_embeddings" in name
        kind, blocks, problem = name.rpartition(".")[2], 0, None
        if is_megatron and (kind == "router" or ".experts." in f"{name}."):
            problem = "its output is not a row for each token. Watch the enclosing mlp instead."
        elif model.groups.tp.size() > 1 and kind in _SPLIT_BY_FEATURES:
            blocks = 2 if kind == "linear_fc1" and model.config.gated_linear_unit else 1
        elif model.groups.tp.size() > 1 and is_in_split_module(name) and kind not in _ROW_PARALLEL:
            problem = (
                "tensor parallelism splits its output. Watch the enclosing self_attention or mlp "
                "instead, or set parallel.tp=1."
            )
        elif model.groups.tp.size() > 1 and not getattr(module, "gather_output", True):
            blocks = vars(module.weight)["partition_stride"]  # a user's column-parallel layer
        return cls(
            groups=model.groups,
            seq_length=length,
            splits_tokens=model.config.sequence_parallel or model.groups.cp.size() > 1,
            sample_axis=1 if is_megatron and not is_table else 0,
            is_transposed=is_table and getattr(module, "reduce_scatter_embeddings", False),
            may_return_bias=is_megatron and kind != "router",  # its second result is the choices
            feature_blocks=blocks,
            problem=problem,
        )

    def tensor_in(self, result: Any) -> Tensor | None:
        """This rank's part of the output, in the graph, from what the module returned."""
        if isinstance(result, tuple) and result:
            has_bias = self.may_return_bias and len(result) == 2 and isinstance(result[1], Tensor)
            result = result[0] + result[1] if has_bias else result[0]
        if not isinstance(result, Tensor):
            return None
        return result.transpose(0, 1) if self.is_transposed else result

    def with_all_tokens(self, part: Tensor) -> Tensor:
        """A collective."""
        if not self.splits_tokens or part.dim() <= 2:
            return part
        return whole_rows(part, 1 - self.sample_axis, self.seq_length, self.groups)

    def with_all_features(self, part: Tensor) -> Tensor:
        """A collective."""
        by_rank = part.new_empty(self.groups.tp.size(), *part.shape)
        mine = part.contiguous().view(-1)
        versions.all_gather_single(by_rank.view(-1), mine, group=self.groups.tp)
        return torch.unflatten(by_rank, -1, (self.feature_blocks, -1)).movedim(0, -2).flatten(-3)

    def part_of(self, whole: Tensor, shape: torch.Size) -> Tensor:
        """This rank's part, of the given shape, of a `[samples, tokens, features]` tensor."""
        if len(shape) == 2:  # a model without sequences
            return whole.reshape(shape)
        tp, tokens = self.groups.tp, shape[1 - self.sample_axis]
        part = whole if whole.size(1) == tokens else my_slices(whole, self.groups.cp)
        if part.size(1) != tokens:
            part = part.chunk(tp.size(), 1)[tp.rank()]
        if self.feature_blocks:
            blocks = part.unflatten(-1, (self.feature_blocks, tp.size(), -1))
            part = blocks[..., tp.rank(), :].flatten(-2)
        return part.movedim(0, self.sample_axis).clone(memory_format=torch.contiguous_format)


def all_ranks_arrive(group: Any, place: str, patience: timedelta) -> bool:
    """A barrier that gives up. It goes through the store, so it cannot pair with a collective."""
    store = dist.distributed_c10d._get_default_store()
    place += f"/{store.add(f'{place}/{dist.get_rank()}', 1)}"  # a script's runs may share a store
    store.set(f"{place}/{dist.get_rank()}", "")
    try:
        store.wait([f"{place}/{rank}" for rank in dist.get_process_group_ranks(group)], patience)
    except RuntimeError:  # the kind of error depends on the kind of store
        return False
    return True
