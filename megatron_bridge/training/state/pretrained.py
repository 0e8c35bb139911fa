"""Gives a new model the weights of `model.pretrained`."""

from pathlib import Path

from megatron_bridge.checkpoint.layout import WEIGHTS
from megatron_bridge.convert.huggingface.reading import PretrainedWeights
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.storage.hub import Repository
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.starting_weights import StartingWeights


class PretrainedSource(StartingWeights):
    def __init__(self, run: RunState, name: str) -> None:
        super().__init__(run, Path(name))
        self._together(lambda: self._open(name))

    def _open(self, name: str) -> None:
        model = self._run.recipe.model
        weight_map = WeightMap(model, self._run.plan.vocab_size)
        files = Repository(name, model.pretrained_revision).weight_files()
        self._weights = PretrainedWeights(files, weight_map)
        self._shapes = dict(weight_map.shapes)
        if self._run.world.ranks.is_main:
            self._weights.check_tie()

    def _fill(self, spans: list[Span]) -> None:
        for piece in (piece for span in spans for piece in span.pieces()):
            self._weights.fill(piece.key.removeprefix(WEIGHTS), piece.offset, piece.view)
