"""Megatron's modules with the same parts and names, computing by the faster ways."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from megatron_bridge.engine.fused import pointwise, products


def fuse(chunk: torch.nn.Module) -> None:
    """After construction, since the two versions' specs name their classes in different ways."""
    for module in chunk.modules():
        kind = type(module)
        if kind in _COUNTERPARTS and _suits(module):
            module.__class__ = _COUNTERPARTS[kind]
        if isinstance(module, ColumnParallelLinear) and module.tp_group.size() == 1:
            module.disable_grad_reduce = True  # so that it gets its input itself, with its mark


def weights_of(chunks: Iterable[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Those of the fused layers and tables. Others may have their own arrangement with DDP."""
    kinds = ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
    modules = (module for chunk in chunks for module in chunk.modules())
    weights = (module._parameters.get("weight") for module in modules if isinstance(module, kinds))
    return list({id(each): each for each in weights if each is not None}.values())


def _suits(module: Any) -> bool:
    if isinstance(module, MLP):
        return bool(module.config.gated_linear_unit and module.config.activation_func is F.silu)
    if isinstance(module, tensor_parallel.VocabParallelEmbedding):
        return bool(module.tp_group.size() == 1)
    # oneDNN generates code for each shape, and an expert's changes with every microbatch.
    return not getattr(module, "is_expert", False)


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        assert self.eps is not None
        return pointwise.rms_norm(x, self.weight, self.eps)


class GatedMLP(MLP):  # type: ignore[misc]
    def forward(
        self, hidden_states: Tensor, per_token_scale: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        both, bias = self.linear_fc1(hidden_states)
        gated = pointwise.swiglu(both if bias is None else both + bias)
        if per_token_scale is not None:  # the router's weight for this expert
            gated = (gated * per_token_scale[..., None]).to(gated.dtype)
        output: tuple[Tensor, Tensor | None] = self.linear_fc2(gated)
        return output


class RotarySelfAttention(SelfAttention):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any,
        rotary_pos_emb: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`rotary_pos_emb` is a `rotary_table`, in place of angles."""
        query, key, value = self.get_query_key_value_tensors(hidden_states)
        if rotary_pos_emb is not None:
            query, key = (pointwise.rotate(each, rotary_pos_emb) for each in (query, key))
            # As a view it would keep the unrotated queries and keys in memory.
            value = value.permute(1, 2, 0, 3).contiguous().permute(2, 0, 1, 3)
        recomputes = self.checkpoint_core_attention and self.training
        attend = self._checkpointed_attention_forward if recomputes else self.core_attention
        output: tuple[Tensor, Tensor | None] = self.linear_proj(
            attend(query, key, value, attention_mask)
        )
        return output


class _Linear:
    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **how: Any) -> Any:
        if how["allreduce_dgrad"] or how["sequence_parallel"]:  # Megatron overlaps the transfer
            return super()._forward_impl(input, weight, bias, **how)  # type: ignore[misc]
        # A hook may have edited the input through `.data`, which leaves no trace.
        return products.linear(input, weight, bias, remakes=not vars(self)["_forward_pre_hooks"])


class ColumnParallelLinear(_Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    pass


class RowParallelLinear(_Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    pass


class VocabParallelEmbedding(tensor_parallel.VocabParallelEmbedding):  # type: ignore[misc]
    def forward(self, ids: Tensor) -> Tensor:
        return products.embedding(ids, self.weight)


_COUNTERPARTS: dict[type, type] = {
    torch.nn.RMSNorm: RMSNorm,
    MLP: GatedMLP,
    SelfAttention: RotarySelfAttention,
    tensor_parallel.ColumnParallelLinear: ColumnParallelLinear,
    tensor_parallel.RowParallelLinear: RowParallelLinear,
    tensor_parallel.VocabParallelEmbedding: VocabParallelEmbedding,
}
