"""Loads a new run's first weights: from our checkpoints, Megatron's, or Hugging Face."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container
from pathlib import Path

import torch

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.config.recipe import MegatronFolder, starting_checkpoints
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.convert.huggingface.reading import PretrainedWeights
from megatron_bridge.convert.megatron.index import checkpoint_at, read_megatron_index
from megatron_bridge.convert.megatron.reading import fill_from_megatron
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.saved_state import WEIGHTS, state_key, stored_weights
from megatron_bridge.core.shapes import EMBEDDING, OUTPUT, Shapes, weight_shapes
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.optimizer import Optimizer
from megatron_bridge.errors import InputError
from megatron_bridge.models.transformers_module import starting_weights
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed, generators_restored, seed_generators
from megatron_bridge.storage.hub import Repository
from megatron_bridge.storage.locations import Location
from megatron_bridge.training.state.averaging import fill_with_average
from megatron_bridge.training.state.snapshot import HookStates, on_all_ranks

# Megatron's default of 128 rows a rank, on eight tensor-parallel ranks.
_USUAL_PADDING = 1024

_log = logging.getLogger(__name__)


class StartingWeights(ABC):
    """The constructor and the methods are collectives, unless they say otherwise."""

    has_every_weight = False
    """Whether it is known in advance that no weight of the unpatched model needs to be drawn."""

    def __init__(self, world: World, path: Location) -> None:
        self._world, self.path = world, path
        self._shapes: Shapes = {}
        """The shapes of the stored weights, under our names."""
        self._loaded: set[str] = set()
        self._origins: dict[int, Shard] = {}
        """Each loaded parameter by its identity, since a patch that wraps it renames it."""
        self._patches: Counter[str] = Counter()

    def __str__(self) -> str:
        return f"the weights of {self.path}"

    def load_new_weights(self, model: Model) -> None:
        """Called for the unpatched model, and again for the modules that hooks have added."""
        # If the checkpoint had the same patch, it holds the patch's weights, even under old names.
        counts = Counter(model.patches)
        reloaded = tuple(f"{name}." for name in counts if counts[name] <= self._patches[name])

        def is_new(name: str, shape: tuple[int, ...]) -> bool:
            is_due = name not in self._loaded or name.startswith(reloaded)
            return is_due and self._shapes.get(name) == shape

        shards = [shard for shard in model.shards if is_new(shard.name, shard.shape)]
        spans = [s for s in model.buffer_spans() if is_new(_name(s), s.whole_shape)]
        self._origins |= {id(shard.parameter): shard for shard in shards}
        self._loaded.update(map(_name, spans), (shard.name for shard in shards))
        materialized = [
            shard for shard in shards if id(shard.parameter) not in model.deferred_parameters
        ]
        spans += [_span(shard, shard.parameter, 0) for shard in materialized]
        self._together(lambda: self._fill(spans))

    def fill(self, shard: Shard, values: torch.Tensor, start: int) -> bool:
        """Load a flat slice of a parameter, and return whether it is stored. Not a collective."""
        origin = self._origins.get(id(shard.parameter))
        if origin is None or origin.shape != shard.shape:
            return False
        with listing.damage_as_input_error(self.path):
            self._fill([_span(origin, values, start)])
        return True

    def finish(self, model: Model, optimizer: Optimizer) -> None:
        """Check that no weight is missing or left over, and load the fp32 master weights."""
        loaded = set(self._world.union(self._loaded))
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
        patched = tuple(f"{name}." for name in (*model.patches, *self._new_parts(model)))
        if lacking := [n for n in model.shapes if n not in loaded and not n.startswith(patched)]:
            raise InputError(f"{self.path} lacks {lacking[0]}. {self._advice_for(lacking[0])}")
        if (dropped := self._patches - Counter(model.patches)) and self._world.ranks.is_main:
            _log.warning(
                "%s had a patch on %s, and this run does not.", self.path, next(iter(dropped))
            )
        if optimizer.precision.dtype != "fp32":  # the masters were made from rounded weights
            materialized = [
                s for s in optimizer.slots if id(s.shard.parameter) not in model.deferred_parameters
            ]
            self._together(lambda: [self.fill(s.shard, s.master, s.start) for s in materialized])
            optimizer.adopt_edits(materialized)
        self._origins = {}  # a replaced module's weights may go now

    @abstractmethod
    def _fill(self, spans: list[Span]) -> None:
        """Copy the stored values into this rank's spans."""

    def _new_parts(self, model: Model) -> list[str]:
        """The modules, other than patches, that may have weights which are not stored."""
        return []

    def _advice_for(self, unused: str) -> str:
        return (
            "Add the hook that patched it, with the options that it had (in `eval`, --trust-code)."
        )

    def _together(self, read: Callable[[], object]) -> None:
        if damage := on_all_ranks(self._world, read):
            raise listing.damaged_error(self.path, damage)


class CheckpointSource(StartingWeights):
    """A checkpoint of ours."""

    def __init__(self, world: World, path: Location, manifest: Manifest) -> None:
        super().__init__(world, path)
        self.manifest, self._patches = manifest, Counter(manifest.patches)
        self._together(self._open)

    @property
    def names_with_states(self) -> set[str]:
        """The parameters that have a value in any parameter state. Not a collective."""
        return {
            name
            for name in stored_weights(self._stored.index)
            for state in self.manifest.parameter_states
            if state_key(state, name) in self._stored.index
        }

    def load_states(
        self, names: Container[str], engine: Engine, hooks: dict[str, Hook], bus: Bus
    ) -> None:
        """For an evaluation: load these parameter states, and all the state of the hooks."""
        engine.model.check_has_patches(self.manifest.patches, self.path)
        hook_states = HookStates(hooks, bus, self._world.device)

        def load() -> None:
            for name, description in self.manifest.parameter_states.items():
                if name in names or name in engine.states or description.owner in hooks:
                    engine.states.load_one(self._stored, name, description)
            hook_states.load(hook_states.read(self._stored, self.manifest, hooks))

        self._together(load)

    def _open(self) -> None:
        self._stored = StoredTensors(self.path, self.manifest)
        index = self._stored.index
        self._shapes = {n: index[WEIGHTS + n].shape for n in stored_weights(index)}

    def _fill(self, spans: list[Span]) -> None:
        self._stored.fill(spans)


class AverageSource(StartingWeights):
    """The mean of several checkpoints of ours. The plan has checked that they are of one model."""

    def __init__(self, world: World, checkpoints: list[tuple[Location, Manifest]]) -> None:
        super().__init__(world, checkpoints[0][0])
        self._patches = Counter(checkpoints[0][1].patches)
        self._stored: list[StoredTensors] = []
        self._together(lambda: self._open(checkpoints))

    def __str__(self) -> str:
        return f"the mean of the weights of {', '.join(str(each.path) for each in self._stored)}"

    def _open(self, checkpoints: list[tuple[Location, Manifest]]) -> None:
        for path, manifest in checkpoints:
            with listing.damage_as_input_error(path):
                self._stored.append(StoredTensors(path, manifest))
        index = self._stored[0].index
        self._shapes = {n: index[WEIGHTS + n].shape for n in stored_weights(index)}

    def _fill(self, spans: list[Span]) -> None:
        fill_with_average(spans, self._stored)


class MegatronSource(StartingWeights):
    """A checkpoint of Megatron's. It has no recipe, so its shapes are all that can be checked."""

    path: Path

    def __init__(self, world: World, path: Path, vocab_size: int) -> None:
        super().__init__(world, path)
        self._vocab_size, self._is_checked = vocab_size, False
        self._together(self._open)

    def load_new_weights(self, model: Model) -> None:
        if not self._is_checked:
            self._together(lambda: self._index.check_holds(model.shapes))
            self._is_checked = True
        super().load_new_weights(model)

    def _open(self) -> None:
        padded, vocab_size = read_megatron_index(self.path), self._vocab_size
        self._index = padded.without_padding(vocab_size)
        self._shapes = {name: weight.shape for name, weight in self._index.weights.items()}
        rows = padded.weights[EMBEDDING].shape[0]
        if rows > vocab_size + _USUAL_PADDING and self._world.ranks.is_main:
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


class PretrainedSource(StartingWeights):
    """The Hugging Face model that `model.pretrained` names."""

    def __init__(self, world: World, name: str, model: ModelConfig, vocab_size: int) -> None:
        super().__init__(world, Path(name))
        self.has_every_weight = not model.layers
        self._together(lambda: self._open(name, model, vocab_size))

    def _open(self, name: str, model: ModelConfig, vocab_size: int) -> None:
        weight_map = WeightMap.of_pretrained(model, vocab_size)
        files = Repository(name, model.pretrained_revision).weight_files()
        self._weights = PretrainedWeights(files, weight_map)
        self._shapes = weight_shapes(weight_map.model, vocab_size)
        if self._world.ranks.is_main:
            self._weights.check_tie()
            for note in self._weights.notes:
                _log.info("%s", note)

    def _new_parts(self, model: Model) -> list[str]:
        return [] if self.has_every_weight else model.part_names

    def _advice_for(self, unused: str) -> str:
        if self.has_every_weight:
            return super()._advice_for(unused)
        return "Give the class in model.layers a weight of that name, or set load_weights=false."

    def _fill(self, spans: list[Span]) -> None:
        for span in spans:
            for piece in span.pieces():
                self._weights.fill(_name(span), piece.offset, piece.view)


class ModuleSource(StartingWeights):
    """transformers' own module, which every rank loads or initialises whole, on the host."""

    has_every_weight = True

    def __init__(
        self, world: World, model: TransformersModelConfig, vocab_size: int, seed: int
    ) -> None:
        super().__init__(world, Path(str(model.pretrained)))
        self._weights: dict[str, torch.Tensor] = {}
        self._together(lambda: self._open(model, vocab_size, seed))

    def finish(self, model: Model, optimizer: Optimizer) -> None:
        super().finish(model, optimizer)
        self._weights = {}

    def _advice_for(self, unused: str) -> str:
        return "If it differs from the embedding, set model.options.tie_word_embeddings=false."

    def _open(self, model: TransformersModelConfig, vocab_size: int, seed: int) -> None:
        with generators_restored():
            seed_generators(derive_seed(seed, "own model"))
            self._weights = starting_weights(model, vocab_size, self._world.ranks.is_main)
        self._shapes = {name: tuple(each.shape) for name, each in self._weights.items()}

    def _fill(self, spans: list[Span]) -> None:
        for span in spans:
            for piece in span.pieces():
                box = zip(piece.offset, piece.view.shape, strict=True)
                piece.view.copy_(self._weights[_name(span)][tuple(slice(a, a + n) for a, n in box)])


def open_starting_weights(plan: Plan, world: World) -> StartingWeights | None:
    """A collective. The main rank picks the checkpoint, since its run may still be saving."""
    init_from, model = plan.recipe.init_from, plan.recipe.model
    if isinstance(init_from, MegatronFolder):
        path = world.from_main(checkpoint_at(init_from.path))
        return MegatronSource(world, path, plan.vocab_size)
    if starts := starting_checkpoints(init_from):
        found = world.from_main([listing.open_newest(each) for each in starts])
        return AverageSource(world, found) if found[1:] else CheckpointSource(world, *found[0])
    if isinstance(model, TransformersModelConfig):
        return ModuleSource(world, model, plan.vocab_size, plan.recipe.seed)
    if model.pretrained and model.load_weights:
        return PretrainedSource(world, model.pretrained, model, plan.vocab_size)
    return None


def _span(shard: Shard, values: torch.Tensor, start: int) -> Span:
    return Span.of_shard(WEIGHTS + shard.name, shard, values, start)


def _name(span: Span) -> str:
    return span.key.removeprefix(WEIGHTS)
