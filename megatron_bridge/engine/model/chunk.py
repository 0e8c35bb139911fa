"""One piece of a built-in model: Megatron's modules from the tokens to the final hidden states."""

import functools
import re
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_bridge.engine.distributed.context_parallel import my_slices
from megatron_bridge.engine.kernels.eager import rotary_table
from megatron_bridge.engine.kernels.gradient_buffers import offer_handles
from megatron_bridge.engine.model.layers.linear import UnshardedEmbedding, weights_of


class LMHeadInputs(NamedTuple):
    """What the logits are made of.

    Megatron gathers a module's weights when it is called, and learns of a backward pass from a
    chunk's outputs. So the output layer is called for its weights, and they are outputs.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def _hand_over(output_layer: Any, tied: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return output_layer.weight if tied is None else tied, output_layer.bias


class Chunk(GPTModel):  # type: ignore[misc]
    """`OutputLayer` goes on from where this ends."""

    is_causal: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers = self.decoder.layers
        self.first_layer: int = layers[0].layer_number - 1 if layers else 0
        if self.pre_process and self.pg_collection.tp.size() == 1:
            self.embedding.word_embeddings = self._whole_embedding()
        if self.post_process:
            self.output_layer.forward = functools.partial(_hand_over, self.output_layer)

    def forward(
        self, tokens: Tensor, position_ids: Tensor, document_lengths: Tensor | None
    ) -> Tensor | LMHeadInputs:
        scale = self.embedding_scale(tokens, document_lengths) if self.pre_process else None
        hidden = run_layers(self, tokens, position_ids, document_lengths, scale)
        if not self.post_process:
            return hidden
        tied = self.share_embeddings_and_output_weights
        weights = self.output_layer(self.shared_embedding_or_output_weight() if tied else None)
        return LMHeadInputs(self.head(hidden), *weights)

    def _whole_embedding(self) -> UnshardedEmbedding:
        """No spec reaches the embedding. The weight stays the one that Megatron has tied."""
        table = UnshardedEmbedding(
            self.vocab_size,
            self.config.hidden_size,
            init_method=self.config.embedding_init_method,
            config=self.config,
            tp_group=self.pg_collection.tp,
        )
        table.weight = self.embedding.word_embeddings.weight
        return table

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
    row_length = tokens.size(1)
    tokens, position_ids = (my_slices(each, groups.cp) for each in (tokens, position_ids))
    embedded = model.embedding(tokens, position_ids) if model.pre_process else None
    if embedded is not None and embedding_scale is not None:
        scale = my_slices(embedding_scale, groups.cp).T[..., None]
        if splits_sequence:
            scale = scale.chunk(groups.tp.size())[groups.tp.rank()]
        embedded = (embedded * scale).to(embedded.dtype)
    angles = None
    if model.position_embedding_type == "rope" and isinstance(model, Chunk):
        angles = rotary_table(
            position_ids, model.rotary_pos_emb.inv_freq, model.config.params_dtype
        )
    elif model.position_embedding_type == "rope":
        # Megatron's own angles count along the row, whatever `position_ids` says.
        frequencies = model.rotary_pos_emb.inv_freq
        angles = position_ids.T[:, :, None, None] * torch.cat([frequencies, frequencies])
    elif model.position_embedding_type not in ("learned_absolute", "none"):
        angles = model._preprocess(tokens, position_ids, decoder_input=embedded)[1]
    if any(layer._compiled_call_impl for layer in model.decoder.layers):
        offer_handles(weights_of([model.decoder]))
        document_lengths = _at_full_width(document_lengths, row_length)
    hidden: Tensor = model.decoder(
        hidden_states=embedded, attention_mask=document_lengths, rotary_pos_emb=angles
    )
    if splits_sequence and model.post_process:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=groups.tp
        )
    return hidden


def _at_full_width(document_lengths: Tensor | None, row_length: int) -> Tensor | None:
    """Compiled layers would be compiled again for another number of documents."""
    if document_lengths is None:
        return None
    return F.pad(document_lengths, (0, max(0, row_length - document_lengths.size(1))))


_LAYER = re.compile(r"decoder\.layers\.(\d+)")
_LOCAL_EXPERT = re.compile(r"\.experts\.local_experts\.(\d+)")


def global_name(chunk: Any, name: str, ep_rank: int) -> str:
    """Number the layers through the whole model and the experts through their layer, from 0."""
    if (layer := _LAYER.match(name)) is None:
        return name
    if expert := _LOCAL_EXPERT.search(name):
        first = ep_rank * chunk.config.num_moe_experts // chunk.config.expert_model_parallel_size
        name = f"{name[: expert.start()]}.experts.{first + int(expert[1])}{name[expert.end() :]}"
    return f"decoder.layers.{chunk.first_layer + int(layer[1])}{name[layer.end() :]}"


def model_order(name: str) -> tuple[int, int, str]:
    if layer := _LAYER.match(name):
        return 1, int(layer[1]), name
    return 0 if name.startswith("embedding") else 2, 0, name
