"""This rank's chunks of a language model, under names that no layout changes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from megatron_bridge.core.patterns import matching
from megatron_bridge.core.seeds import derive_seed
from megatron_bridge.engine.cross_entropy import OutputLayer
from megatron_bridge.engine.shards import Shard, describe
from megatron_bridge.engine.world import World

_EMBEDDING, _OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# Containers whose extent depends on the layout, and modules that never run on their own.
_UNNAMED_MODULES = ("", "decoder", "decoder.layers", "output_layer", "rotary_pos_emb")


class Chunk(GPTModel):  # type: ignore[misc]
    """Megatron's model up to the final hidden states. `OutputLayer` goes on from there."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.first_layer: int = self.decoder.layers[0].layer_number - 1

    def _postprocess(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        return hidden_states


class Model:
    def __init__(self, chunks: list[Chunk], vocab_size: int, world: World) -> None:
        self.chunks = chunks
        self.config: TransformerConfig = chunks[0].config
        self.vocab_size = vocab_size
        self._world = world
        self._frozen: set[str] = set()
        self.module_names: list[str] = []
        """Of the whole model, like `shapes`."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.shards: list[Shard] = []
        self._survey()

    def modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for chunk in self.chunks:
            for name, module in chunk.named_modules():
                if name not in _UNNAMED_MODULES:
                    yield _global_name(chunk, name), module

    def output_layer(self) -> OutputLayer:
        """On the last stage."""
        last = self.chunks[-1]
        tied = last.share_embeddings_and_output_weights
        weight = last.shared_embedding_or_output_weight() if tied else last.output_layer.weight
        return OutputLayer(weight, self.vocab_size, self._world.groups.tp)

    def freeze(self, pattern: str) -> None:
        """Takes effect in `finish_edits`."""
        self._frozen.update(matching(pattern, self.shapes, "parameter"))

    def patch(
        self, pattern: str, build: Callable[[torch.nn.Module], torch.nn.Module], seed: int
    ) -> None:
        """A collective."""
        names = set(matching(pattern, self.module_names, "module"))
        for chunk in self.chunks:
            # Innermost first, since replacing a module moves those inside it.
            for local_name, module in reversed(list(chunk.named_modules())):
                if (name := _global_name(chunk, local_name)) in names:
                    self._world.reseed(derive_seed(seed, "patch", name))
                    replacement = build(module)
                    if not isinstance(replacement, torch.nn.Module):
                        raise TypeError(f"`build` must return a module, not {replacement!r}")
                    replacement.to(self._world.device, self.config.params_dtype)
                    chunk.set_submodule(local_name, replacement)
        self._survey()

    def finish_edits(self) -> None:
        """Freeze on every rank what any rank froze: one frozen copy of a tied weight deadlocks."""
        mine = self._frozen | {s.name for s in self.shards if not s.parameter.requires_grad}
        self._frozen = set().union(*self._world.gather_objects(mine))
        for shard in self.shards:
            shard.parameter.requires_grad_(shard.name not in self._frozen)
        if self.config.recompute_granularity == "full" and self.chunks[0].pre_process:
            # A recomputed layer gets no gradients unless its input asks for them.
            self.chunks[0].embedding.register_forward_hook(_require_gradient)

    @property
    def trainable_names(self) -> list[str]:
        return [name for name in self.shapes if name not in self._frozen]

    def _survey(self) -> None:
        self.shards = []
        for chunk in self.chunks:
            for local_name, parameter in chunk.named_parameters():
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
                is_tied = local_name == _OUTPUT and chunk.share_embeddings_and_output_weights
                name = _EMBEDDING if is_tied else _global_name(chunk, local_name)
                is_vocabulary = name == _OUTPUT or (
                    name.startswith("embedding.") and parameter.tensor_model_parallel
                )
                rows = self.vocab_size if is_vocabulary else None
                self.shards.append(describe(name, parameter, self._world.ranks, rows))
        mine = {shard.name: shard.shape for shard in self.shards}, [n for n, _ in self.modules()]
        is_speaker = self._world.ranks.dp_rank == self._world.ranks.tp_rank == 0
        stages = list(filter(None, self._world.gather_objects(mine if is_speaker else None)))
        shapes = {name: shape for stage, _ in stages for name, shape in stage.items()}
        self.shapes = {name: shapes[name] for name in sorted(shapes, key=_model_order)}
        self.module_names = sorted((n for _, names in stages for n in names), key=_model_order)


def _require_gradient(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        output.requires_grad_()


def _global_name(chunk: Chunk, name: str) -> str:
    """Number the layers through the whole model, from 0."""
    layer = re.match(r"decoder\.layers\.(\d+)", name)
    if layer is None:
        return name
    return f"decoder.layers.{chunk.first_layer + int(layer[1])}{name[layer.end() :]}"


def _model_order(name: str) -> tuple[int, int, str]:
    if layer := re.match(r"decoder\.layers\.(\d+)", name):
        return 1, int(layer[1]), name
    return 0 if name.startswith("embedding") else 2, 0, name
