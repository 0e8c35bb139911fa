"""Gives a new model the weights of a checkpoint, and nothing else of it."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container
from pathlib import Path

import torch

from megatron_bridge.checkpoint import hook_state, listing
from megatron_bridge.checkpoint.manifest import Damaged, Manifest
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.config.recipe import MegatronFolder
from megatron_bridge.convert.huggingface.reading import PretrainedWeights
from megatron_bridge.convert.megatron.index import checkpoint_at, read_megatron_index
from megatron_bridge.convert.megatron.reading import fill_from_megatron
from megatron_bridge.core import saved_state
from megatron_bridge.core.saved_state import WEIGHTS
from megatron_bridge.core.shapes import EMBEDDING, OUTPUT, Shapes
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.errors import InputError
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.storage.hub import Repository
from megatron_bridge.training.run import RunState
from megatron_bridge.training.state.restoring import (
    check_patches,
    load_parameter_state,
    on_all_ranks,
)

# Megatron's default of 128 rows a rank, on eight tensor-parallel ranks.
_USUAL_PADDING = 1024

_log = logging.getLogger(__name__)


class StartingWeights(ABC):
    """Making one is a collective, and so are its methods unless they say otherwise."""

    def __init__(self, run: RunState, path: Path) -> None:
        self._run, self.path = run, path
        self._shapes: Shapes = {}
        """Of the stored weights, by our names."""
        self._loaded: set[str] = set()
        self._origins: dict[int, Shard] = {}
        """Each loaded parameter by its identity, since a patch that wraps it renames it."""
        self._patches: Counter[str] = Counter()

    def load_new_weights(self) -> None:
        """Once for the plain model, and again for what hooks have patched into it."""
        model = self._run.engine.model
        # A patch that the checkpoint had too may have made a weight anew under its old name.
        now = Counter(model.patches)
        again = tuple(f"{name}." for name in now if now[name] <= self._patches[name])

        def is_new(name: str, shape: tuple[int, ...]) -> bool:
            is_due = name not in self._loaded or name.startswith(again)
            return is_due and self._shapes.get(name) == shape

        shards = [shard for shard in model.shards if is_new(shard.name, shard.shape)]
        spans = [s for s in saved_state.buffer_spans(model) if is_new(_name(s), s.whole_shape)]
        self._origins |= {id(shard.parameter): shard for shard in shards}
        self._loaded.update(map(_name, spans), (shard.name for shard in shards))
        solid = [shard for shard in shards if id(shard.parameter) not in model.deferred_parameters]
        spans += [_span(shard, shard.parameter, 0) for shard in solid]
        self._together(lambda: self._fill(spans))

    def fill(self, shard: Shard, values: torch.Tensor, start: int) -> bool:
        """Set a run of a parameter's elements, if it is a stored one. Not a collective."""
        origin = self._origins.get(id(shard.parameter))
        if origin is None or origin.shape != shard.shape:
            return False
        try:
            self._fill([_span(origin, values, start)])
        except Damaged as damage:
            raise listing.damaged_error(self.path, damage) from None
        return True

    def finish(self) -> None:
        """Once there is an optimizer."""
        loaded = set[str]().union(*self._run.world.gather_objects(self._loaded))
        model = self._run.engine.model
        if unused := sorted(self._shapes.keys() - loaded):
            if (name := unused[0]) in model.shapes:
                raise InputError(
                    f"{self.path} holds {name} with the shape {self._shapes[name]}, but this "
                    f"run's is {model.shapes[name]}. Use the options that it was trained with."
                )
            raise InputError(
                f"{self.path} holds {unused[0]}, for which this model has no place. "
                + self._advice_for(unused[0])
            )
        patched = tuple(f"{name}." for name in model.patches)
        if lacking := [n for n in model.shapes if n not in loaded and not n.startswith(patched)]:
            raise InputError(f"{self.path} lacks {lacking[0]}. {self._advice_for(lacking[0])}")
        if (dropped := self._patches - Counter(model.patches)) and self._run.world.ranks.is_main:
            _log.warning(
                "%s had a patch on %s, and this run does not.", self.path, next(iter(dropped))
            )
        optimizer = self._run.engine.optimizer
        if optimizer.precision.dtype != "fp32":  # the masters were made from rounded weights
            solid = [
                s for s in optimizer.slots if id(s.shard.parameter) not in model.deferred_parameters
            ]
            self._together(lambda: [self.fill(s.shard, s.master, s.start) for s in solid])
            optimizer.adopt_edits(solid)
        self._origins = {}  # a replaced module's weights may go now

    @abstractmethod
    def _fill(self, spans: list[Span]) -> None:
        """Copy the stored values into this rank's spans."""

    def _advice_for(self, unused: str) -> str:
        return (
            "Add the hook that patched it, with the options that it had (in `eval`, --trust-code)."
        )

    def _together(self, read: Callable[[], object]) -> None:
        if damage := on_all_ranks(self._run, read):
            raise listing.damaged_error(self.path, damage)


class CheckpointSource(StartingWeights):
    """A checkpoint of ours."""

    def __init__(self, run: RunState, path: Path, manifest: Manifest) -> None:
        super().__init__(run, path)
        self.manifest, self._patches = manifest, Counter(manifest.patches)
        self._together(self._open)

    @property
    def names_with_states(self) -> set[str]:
        """The parameters that have a value in any parameter state. Not a collective."""
        return {
            name
            for name in saved_state.stored_weights(self._stored.index)
            for state in self.manifest.parameter_states
            if saved_state.state_key(state, name) in self._stored.index
        }

    def load_states(self, names: Container[str]) -> None:
        """For an evaluation: these parameter states, and all that belongs to the run's hooks."""
        run, manifest = self._run, self.manifest
        check_patches(run, self.path, manifest)

        def load() -> None:
            for name, described in manifest.parameter_states.items():
                if name in names or described.owner in run.plan.hooks:
                    load_parameter_state(run, self._stored, manifest, name)
            for name, hook in run.plan.hooks.items():
                if encoded := manifest.hooks.get(name):
                    state = hook_state.decode(encoded, self._stored.whole, run.world.device)
                    run.bus.call(name, hook.load_state_dict, state)

        self._together(load)

    def _open(self) -> None:
        self._stored = StoredTensors(self.path, self.manifest)
        index = self._stored.index
        self._shapes = {
            n: index[saved_state.WEIGHTS + n].shape for n in saved_state.stored_weights(index)
        }

    def _fill(self, spans: list[Span]) -> None:
        self._stored.fill(spans)


class MegatronSource(StartingWeights):
    """A checkpoint of Megatron's. It has no recipe, so its shapes are all that can be checked."""

    def __init__(self, run: RunState, path: Path) -> None:
        super().__init__(run, path)
        self._is_checked = False
        self._together(self._open)

    def load_new_weights(self) -> None:
        if not self._is_checked:
            self._together(lambda: self._index.check_holds(self._run.engine.model.shapes))
            self._is_checked = True
        super().load_new_weights()

    def _open(self) -> None:
        padded, vocab_size = read_megatron_index(self.path), self._run.plan.vocab_size
        self._index = padded.without_padding(vocab_size)
        self._shapes = {name: weight.shape for name, weight in self._index.weights.items()}
        rows = padded.weights[EMBEDDING].shape[0]
        if rows > vocab_size + _USUAL_PADDING and self._run.world.ranks.is_main:
            _log.warning(
                "%s has a vocabulary of %d, and this run takes the first %d. Unless the rest is "
                "padding, set data.tokenizer to the one that it was trained with.",
                self.path,
                rows,
                vocab_size,
            )

    def _fill(self, spans: list[Span]) -> None:
        for span in spans:
            fill_from_megatron(self._index, _name(span), span)

    def _advice_for(self, unused: str) -> str:
        if unused == OUTPUT:
            return "Set model.tie_embeddings=false."
        return "Give the family and the sizes that it was trained with, or patch that module in."


def open_source(run: RunState, init_from: Path | MegatronFolder) -> StartingWeights:
    """A collective. The main rank chooses, since the run that is named may still be saving."""
    if isinstance(init_from, MegatronFolder):
        return MegatronSource(run, run.world.from_main(checkpoint_at(init_from.path)))
    return CheckpointSource(run, *run.world.from_main(listing.open_newest(init_from)))


def _span(shard: Shard, values: torch.Tensor, start: int) -> Span:
    return Span.of_shard(saved_state.WEIGHTS + shard.name, shard, values, start)


def _name(span: Span) -> str:
    return span.key.removeprefix(saved_state.WEIGHTS)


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
