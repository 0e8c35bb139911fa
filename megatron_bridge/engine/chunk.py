"""One piece of a built-in model: Megatron's modules from the tokens to the final hidden states."""

from typing import Any, ClassVar

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_bridge.engine.context_parallel import my_slices


class Chunk(GPTModel):  # type: ignore[misc]
    """`OutputLayer` goes on from where this ends."""

    is_causal: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.first_layer: int = self.decoder.layers[0].layer_number - 1

    def forward(
        self, tokens: Tensor, position_ids: Tensor, document_lengths: Tensor | None
    ) -> Tensor:
        scale = self.embedding_scale(tokens, document_lengths) if self.pre_process else None
        hidden = run_layers(self, tokens, position_ids, document_lengths, scale)
        return self.head(hidden) if self.post_process else hidden

    def embedding_scale(self, tokens: Tensor, document_lengths: Tensor | None) -> Tensor | None:
        """A factor for each token's embedding. It sees whole rows, in every layout."""
        return None

    def head(self, hidden: Tensor) -> Tensor:
        """What comes between the final norm and the output layer, a token at a time.

        All tensor-parallel ranks have the same `hidden`, also under sequence parallelism.
        """
        return hidden


def run_layers(
    model: GPTModel,
    tokens: Tensor,
    position_ids: Tensor,
    document_lengths: Tensor | None,
    embedding_scale: Tensor | None = None,
) -> Tensor:
    """From whole rows to `[sequence, batch, features]`, for this context-parallel rank's slices."""
    groups, splits_sequence = model.pg_collection, model.config.sequence_parallel
    tokens, position_ids = (my_slices(each, groups.cp) for each in (tokens, position_ids))
    embedded, angles, *_ = model._preprocess(tokens, position_ids)
    if embedding_scale is not None:
        scale = my_slices(embedding_scale, groups.cp).T[..., None]
        if splits_sequence:
            scale = scale.chunk(groups.tp.size())[groups.tp.rank()]
        embedded = (embedded * scale).to(embedded.dtype)
    if angles is not None and document_lengths is not None:
        # Megatron's rotary angles count along the row, whatever `position_ids` says.
        frequencies = model.rotary_pos_emb.inv_freq
        angles = position_ids.T[:, :, None, None] * torch.cat([frequencies, frequencies])
    hidden: Tensor = model.decoder(
        hidden_states=embedded, attention_mask=document_lengths, rotary_pos_emb=angles
    )
    if splits_sequence and model.post_process:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=groups.tp
        )
    return hidden
