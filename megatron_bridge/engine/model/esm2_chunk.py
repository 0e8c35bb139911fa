"""A model chunk of ESM-2: bidirectional attention, token dropout, and a masked-LM head."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_bridge.engine.model.chunk import Chunk

# ESM-2 scales by the fraction of tokens that were not <mask> in its pretraining, not in this run.
_UNMASKED_IN_PRETRAINING = 1 - 0.15 * 0.8


class MaskedLMHead(torch.nn.Module):
    """Replicated on the tensor-parallel ranks, which all have the same input and gradient."""

    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.dense = torch.nn.Linear(hidden_size, hidden_size)
        self.layer_norm = torch.nn.LayerNorm(hidden_size, eps)

    def forward(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self.layer_norm(F.gelu(self.dense(hidden)))
        return normed


class EncoderChunk(Chunk):
    """Token dropout zeroes the embedding of `dropped_token`. None turns token dropout off."""

    def __init__(self, *, dropped_token: int | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._dropped_token = dropped_token
        if self.post_process:
            self.lm_head = MaskedLMHead(self.config.hidden_size, self.config.layernorm_epsilon)
            bias = torch.nn.Parameter(torch.empty(self.output_layer.output_size_per_partition))
            tensor_parallel.set_tensor_model_parallel_attributes(bias, True, 0, 1)
            self.output_layer.bias = bias

    def embedding_scale(self, tokens: Tensor, document_lengths: Tensor | None) -> Tensor | None:
        """Zero for a <mask> token. The rest of its document is scaled up, as in dropout."""
        if self._dropped_token is None:
            return None
        is_kept = (tokens != self._dropped_token).flatten()
        if document_lengths is None:
            document_lengths = torch.full((len(tokens), 1), tokens.size(1))
        lengths = document_lengths.flatten().to(tokens.device, non_blocking=True)
        # With `output_size` this does not wait for the device.
        documents = torch.repeat_interleave(lengths, output_size=tokens.numel())
        kept = torch.zeros_like(lengths).index_add_(0, documents, is_kept.long())
        factors = _UNMASKED_IN_PRETRAINING * lengths / kept.clamp(min=1)
        return (factors[documents] * is_kept).view_as(tokens)

    def head(self, hidden: Tensor) -> Tensor:
        features: Tensor = self.lm_head(hidden)
        return features
