"""The linear layers and the embedding, which add weight gradients straight into DDP's buffers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_bridge.engine.kernels.linear import embedding, linear


class _LinearMixin:
    is_expert: bool
    quantized_matmul: Callable[..., Tensor] | None = None
    """If set, it computes the layer in FP8 or FP4."""

    def _forward_impl(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> Any:
        if self.quantized_matmul is not None:
            return self.quantized_matmul(input=input, weight=weight, bias=bias, **options)
        # Megatron's version overlaps the collectives with the GEMMs. It also suits an ungrouped
        # expert, whose shape changes with every microbatch: oneDNN generates code for each shape.
        if options["allreduce_dgrad"] or options["sequence_parallel"] or self.is_expert:
            return super()._forward_impl(input, weight, bias, **options)  # type: ignore[misc]
        # A hook may have edited the input through `.data`, and recomputing would undo that.
        return linear(input, weight, bias, recomputes=not vars(self)["_forward_pre_hooks"])


class ColumnParallelLinear(_LinearMixin, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.tp_group.size() == 1:
            self.disable_grad_reduce = True  # so that the input keeps its `recompute.mark`


class RowParallelLinear(_LinearMixin, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    pass


class UnshardedEmbedding(tensor_parallel.VocabParallelEmbedding):  # type: ignore[misc]
    """For a vocabulary that is not split."""

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


def weights_of(chunks: Iterable[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """The weights of this file's modules. Other modules may use DDP's buffers in their own way."""
    kinds = ColumnParallelLinear, RowParallelLinear, UnshardedEmbedding
    modules = (module for chunk in chunks for module in chunk.modules())
    weights = (module._parameters.get("weight") for module in modules if isinstance(module, kinds))
    return list({id(each): each for each in weights if each is not None}.values())
