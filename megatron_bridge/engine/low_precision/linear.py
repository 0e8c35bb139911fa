"""A quantised matrix product in the place of a Megatron linear layer's own."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor


class Product(ABC):
    """It is called as `_forward_impl` is, and makes tensor parallelism's transfers as that does."""

    @abstractmethod
    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`inputs @ weight.T`, in autograd, for at least one row."""

    def install(self, layer: Any) -> None:
        if hasattr(layer, "low_precision_product"):
            layer.low_precision_product = self
        else:  # Megatron's own class, in a user's model
            layer._forward_impl = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any,
        **_: Any,
    ) -> Tensor:
        if sequence_parallel:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=tp_group)
        elif allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
        # An expert may have no tokens. Its weight must still get a gradient, of zeros.
        output = self.multiply(input, weight) if input.numel() else input @ weight.T
        return output if bias is None else output + bias
