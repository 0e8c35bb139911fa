"""A model chunk: the part of a built-in model that one (virtual) pipeline stage runs."""

import functools
import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megatron_bridge.engine.distributed.context_parallel import my_slices
from megatron_bridge.engine.kernels.eager import rotary_table
from megatron_bridge.engine.kernels.gradient_buffers import refresh_handles
from megatron_bridge.engine.model.layers.linear import UnshardedEmbedding, weights_of

_LAYER = re.compile(r"decoder\.layers\.(\d+)")
_LOCAL_EXPERT = re.compile(r"\.experts\.local_experts\.(\d+)")


class LMHeadInputs(NamedTuple):
    """What the last chunk returns instead of logits.

    Megatron all-gathers a module's weights when it is called, and detects the backward pass on a
    chunk's outputs. So the output layer is called to get its weights, and the chunk returns them.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def _return_weights(output_layer: Any, tied: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return output_layer.weight if tied is None else tied, output_layer.bias


class Chunk(GPTModel):  # type: ignore[misc]
    """Runs up to the final hidden states. `cross_entropy.OutputLayer` computes the rest."""

    def __init__(self, *args: Any, scale_embeddings: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scale_embeddings = scale_embeddings
        self.rope_amplitude = 1.0
        self.window_frequencies: Tensor | None = None
        """RoPE's frequencies in the layers with a window, if they have their own."""
        layers = self.decoder.layers
        self.first_layer: int = layers[0].layer_number - 1 if layers else 0
        if self.pre_process and self.pg_collection.tp.size() == 1:
            self.embedding.word_embeddings = self._whole_embedding()
        if self.post_process:
            self.output_layer.forward = functools.partial(_return_weights, self.output_layer)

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
        """The layer spec cannot set the embedding's class. The tied weight object is kept."""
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
        """An optional factor for each token's embedding. It gets whole rows in every layout."""
        if not self._scale_embeddings:
            return None
        # Rounded to the model's dtype, as Gemma's weights expect.
        factor = self.config.hidden_size**0.5
        return torch.full_like(tokens, factor, dtype=self.config.params_dtype)

    def rotary_tables(self, position_ids: Tensor) -> Tensor:
        """The `rotary_table` of most layers, followed by that of the windowed ones, if any."""
        dtype = self.config.params_dtype
        table = rotary_table(position_ids, self.rotary_pos_emb.inv_freq, dtype, self.rope_amplitude)
        if self.window_frequencies is None:
            return table
        return torch.cat([table, rotary_table(position_ids, self.window_frequencies, dtype)])

    def head(self, hidden: Tensor) -> Tensor:
        """A per-token transformation between the final norm and the output layer.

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
    """Run the embedding and layers on this context-parallel rank's slices of the given rows.

    Returns `[sequence, batch, features]`.
    """
    groups = model.pg_collection
    row_length = tokens.size(1)
    tokens, position_ids = (my_slices(each, groups.cp) for each in (tokens, position_ids))
    embedded = model.embedding(tokens, position_ids) if model.pre_process else None
    if embedded is not None and embedding_scale is not None:
        scale = my_slices(embedding_scale, groups.cp).T[..., None]
        if model.config.sequence_parallel:
            scale = scale.chunk(groups.tp.size())[groups.tp.rank()]
        embedded = (embedded * scale).to(embedded.dtype)
    angles = None
    if model.position_embedding_type == "rope" and isinstance(model, Chunk):
        angles = model.rotary_tables(position_ids)
    elif model.position_embedding_type == "rope":
        # Megatron's own angles count along the row, whatever `position_ids` says.
        rotary = model.rotary_pos_emb
        frequencies = rotary.inv_freq / (rotary.seq_len_interpolation_factor or 1)
        pairs = torch.stack([frequencies, frequencies], 1 if rotary.rotary_interleaved else 0)
        angles = position_ids.T[:, :, None, None] * pairs.flatten()
    elif model.position_embedding_type not in ("learned_absolute", "none"):
        angles = model._preprocess(tokens, position_ids, decoder_input=embedded)[1]
    if any(layer._compiled_call_impl for layer in model.decoder.layers):
        refresh_handles(weights_of([model.decoder]))
        if document_lengths is not None:  # or they would recompile for each number of documents
            padding = max(0, row_length - document_lengths.size(1))
            document_lengths = F.pad(document_lengths, (0, padding))
    hidden: Tensor = model.decoder(
        hidden_states=embedded, attention_mask=document_lengths, rotary_pos_emb=angles
    )
    if model.config.sequence_parallel and model.post_process:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=groups.tp
        )
    return hidden


def global_name(chunk: Any, name: str, ep_rank: int) -> str:
    """The name in the whole model: layers and experts are numbered from 0 across all ranks."""
    if (layer := _LAYER.match(name)) is None:
        return name
    if expert := _LOCAL_EXPERT.search(name):
        first = ep_rank * chunk.config.num_moe_experts // chunk.config.expert_model_parallel_size
        name = f"{name[: expert.start()]}.experts.{first + int(expert[1])}{name[expert.end() :]}"
    return f"decoder.layers.{chunk.first_layer + int(layer[1])}{name[layer.end() :]}"


def model_order(name: str) -> tuple[int, int, str]:
    """A sort key for global names: the embedding, the layers in order, then the rest."""
    if layer := _LAYER.match(name):
        return 1, int(layer[1]), name
    return 0 if name.startswith("embedding") else 2, 0, name
