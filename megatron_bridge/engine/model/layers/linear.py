"""The linear layers and the embedding, whose weights' gradients go straight into DDP's buffers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_bridge.engine.kernels.linear import embedding, linear


class _Linear:
    is_expert: bool
    quantized_matmul: Callable[..., Tensor] | None = None
    """Takes the place of `_forward_impl`, for FP8 and FP4."""

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **how: Any) -> Any:
        if self.quantized_matmul is not None:
            return self.quantized_matmul(input=input, weight=weight, bias=bias, **how)
        # Megatron overlaps the transfers. And oneDNN generates code for each shape, while a lone
        # expert's changes with every microbatch.
        if how["allreduce_dgrad"] or how["sequence_parallel"] or self.is_expert:
            return super()._forward_impl(input, weight, bias, **how)  # type: ignore[misc]
        # A hook may have edited the input through `.data`, which leaves no trace.
        return linear(input, weight, bias, recomputes=not vars(self)["_forward_pre_hooks"])


class ColumnParallelLinear(_Linear, tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.tp_group.size() == 1:
            self.disable_grad_reduce = True  # so that it gets its input itself, with its mark


class RowParallelLinear(_Linear, tensor_parallel.RowParallelLinear):  # type: ignore[misc]
    pass


class UnshardedEmbedding(tensor_parallel.VocabParallelEmbedding):  # type: ignore[misc]
    """For a vocabulary that is not split."""

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


def weights_of(chunks: Iterable[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Those of these modules. Others may have their own arrangement with DDP."""
    kinds = ColumnParallelLinear, RowParallelLinear, UnshardedEmbedding
    modules = (module for chunk in chunks for module in chunk.modules())
    weights = (module._parameters.get("weight") for module in modules if isinstance(module, kinds))
    return list({id(each): each for each in weights if each is not None}.values())
