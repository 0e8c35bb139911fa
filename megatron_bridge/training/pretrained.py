"""Gives a new model the weights of `model.pretrained`."""

from collections.abc import Iterable

from megatron_bridge.checkpoint.pieces import Span
from megatron_bridge.config.hub import Repository
from megatron_bridge.engine.shards import Shard
from megatron_bridge.models.correspondence import Correspondence
from megatron_bridge.models.pretrained_weights import PretrainedWeights
from megatron_bridge.training.restoring import on_all_ranks
from megatron_bridge.training.run import RunState


class PretrainedSource:
    """Stands where a `WeightSource` would. Making one is a collective."""

    def __init__(self, run: RunState, name: str) -> None:
        self._run, self.path = run, name
        self._loaded: dict[int, Shard] = {}
        """By the parameter's identity, since a patch that wraps a module renames its weights."""
        on_all_ranks(run, self._open)

    def load_new_weights(self) -> None:
        """The plain model's. The files have nothing for what hooks patch in afterwards."""
        if not self._loaded:
            shards = self._run.engine.model.shards
            self._fill(Span.of_shard(shard.name, shard, shard.parameter) for shard in shards)
            self._loaded = {id(shard.parameter): shard for shard in shards}

    def finish(self) -> None:
        """Once there is an optimizer."""
        optimizer = self._run.engine.optimizer
        if optimizer.precision.dtype != "fp32":  # the masters were made from rounded weights
            self._fill(
                Span.of_shard(loaded.name, slot.shard, slot.master, slot.start)
                for slot in optimizer.slots
                if (loaded := self._loaded.get(id(slot.shard.parameter)))
                and loaded.shape == slot.shard.shape
            )
            optimizer.adopt_edits(optimizer.slots)
        self._loaded = {}  # a replaced module's weights may go now

    def _open(self) -> None:
        model = self._run.recipe.model
        files = Repository(self.path, model.pretrained_revision).weight_files()
        self._weights = PretrainedWeights(files, Correspondence(model, self._run.plan.vocab_size))
        if self._run.world.ranks.is_main:
            self._weights.check_tie()

    def _fill(self, spans: Iterable[Span]) -> None:
        for piece in (piece for span in spans for piece in span.pieces()):
            self._weights.fill(piece.key, piece.offset, piece.view)
