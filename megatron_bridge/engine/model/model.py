"""This rank's model chunks: layout-independent names, freezing, patching and buffers."""

import itertools
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.core.names import matching, unmatched
from megatron_bridge.core.run import TrainingPass
from megatron_bridge.core.saved_state import WEIGHTS, stored_weights
from megatron_bridge.core.shapes import EMBEDDING, OUTPUT, OUTPUT_BIAS
from megatron_bridge.core.split_linear import Merges, declared_merges
from megatron_bridge.engine.distributed.shards import Shard, describe, replica_group
from megatron_bridge.engine.distributed.spans import SavedTensors, Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.compiled import UNTUNED
from megatron_bridge.engine.model import patching
from megatron_bridge.engine.model.chunk import Chunk, global_name, model_order
from megatron_bridge.engine.model.deferred_init import OWN_VALUES, DeferredParameters
from megatron_bridge.engine.model.expert_biases import ExpertBiases
from megatron_bridge.engine.model.layers.module_hooks import guard_on_hooks, wait_for_weights_ahead
from megatron_bridge.engine.model.layers.moe import experts_reversed
from megatron_bridge.engine.model.layers.parts import LayerPart
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.seeds import derive_seed
from megatron_bridge.storage.locations import Location

# Containers whose extent depends on the layout, and modules that never run on their own.
_UNNAMED_MODULES = ("", "decoder", "decoder.layers", "output_layer", "rotary_pos_emb")


class Model:
    def __init__(
        self, chunks: list[Chunk], vocab_size: int, kernels: Kernels, world: World
    ) -> None:
        self.chunks, self.kernels = chunks, kernels
        self.config: TransformerConfig = chunks[0].config
        self.vocab_size = vocab_size
        self._world, self.groups = world, world.groups
        self._frozen: set[str] = set()
        self._trained: set[str] = set()
        self.module_names: list[str] = []
        """The modules of the whole model, on all ranks."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.weight_names: set[str] = set()
        """The parameters and the buffers."""
        self.shards: list[Shard] = []
        self.patches: list[str] = []
        """The names of the modules that hooks have replaced."""
        self.merges: Merges = {}
        """How the whole model's adapters merge into their layers."""
        self.uses_all_parameters = True
        """Whether every parameter is known to get a gradient from every microbatch."""
        self.exposed: set[str] = set()
        """The parameters that hooks hold, and so may edit at any time."""
        self.training_pass: TrainingPass | None = None
        self.deferred_parameters = DeferredParameters()
        self.expert_biases = ExpertBiases()
        self._index_parameters()
        self._base = {id(shard.parameter): shard.parameter for shard in self.shards}
        self.part_names = world.union(
            n for n, each in self.modules() if isinstance(each, LayerPart)
        )
        """The modules of the whole model that are classes of `model.layers`."""
        self._linear_layers = [n for n, m in self.modules() if patching.is_linear_in_a_layer(n, m)]

    def linear_layers(self) -> list[str]:
        """Those in the layers of the whole, unpatched model. A collective."""
        usable = getattr(self.chunks[0], "plain_linears", self._linear_layers)
        names = (name for name in self._linear_layers if name in usable)
        return sorted(self._world.union(names), key=model_order)

    def is_inside_a_part(self, name: str) -> bool:
        """Whether a module belongs to a class of `model.layers`."""
        return name.startswith(tuple(f"{each}." for each in self.part_names))

    def modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for chunk in self.chunks:
            for name, module in chunk.named_modules():
                unnamed = _UNNAMED_MODULES if getattr(chunk, "is_megatron", True) else ("",)
                is_plumbing = isinstance(module, IdentityOp) or name.endswith(".local_experts")
                if name not in unnamed and not is_plumbing:
                    yield self._name(chunk, name), module

    def layers(self) -> dict[str, torch.nn.Module]:
        """This rank's layers: in any model, the members of its outermost lists."""
        return {n: module for n, module in self.modules() if re.fullmatch(r"(?:\D+\.)?\d+", n)}

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The persistent buffers, which users' own modules and some routers have."""
        roots: list[tuple[str, torch.nn.Module]] = [("", chunk) for chunk in self.chunks]
        for name, module in [*roots, *self.modules()]:
            for key, buffer in module.named_buffers(recurse=False):
                if key not in module._non_persistent_buffers_set:
                    yield f"{name}.{key}".lstrip("."), buffer

    def freeze(self, pattern: str) -> None:
        """Mark parameters as frozen, which `finish_edits` applies."""
        self._frozen.update(matching(pattern, self.shapes, "parameter"))

    def freeze_base(self) -> None:
        self._frozen.update(s.name for s in self.shards if id(s.parameter) in self._base)

    def train(self, pattern: str) -> None:
        self._trained.update(matching(pattern, self.shapes, "parameter"))

    def patch(
        self,
        patterns: tuple[str, ...],
        build: Callable[[torch.nn.Module], torch.nn.Module],
        seed: int,
        uses_all_parameters: bool,
    ) -> None:
        """Replace the matching modules. A collective, so one stage's error is raised on all."""
        self._check_same_call(", ".join(patterns))
        if problems := list(unmatched(patterns, self.module_names, "module")):
            raise RecipeError(*problems)
        names = {name for each in patterns for name in matching(each, self.module_names, "module")}
        with self.all_or_nothing():
            if problem := self._world.first(self._replace(names, build, seed)):
                raise RecipeError(problem)
        self.patches += sorted(names)
        self.uses_all_parameters &= uses_all_parameters
        old_names = {id(shard.parameter): shard.name for shard in self.shards}
        self._index_parameters()
        for chosen in self._frozen, self._trained:  # a wrapper renames what it wraps
            chosen |= {s.name for s in self.shards if old_names.get(id(s.parameter)) in chosen}

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        restore_modules = patching.remember(self.chunks)
        attributes = vars(self) | {"patches": list(self.patches)}
        try:
            yield
        except Exception:
            restore_modules()
            vars(self).update(attributes)
            raise

    def finish_edits(self, also_trained: Container[str] = ()) -> None:
        """Freeze on every rank what any rank froze: one frozen copy of a tied weight deadlocks."""
        self._check_same_call(None)
        self._trained.update(name for name in self.shapes if name in also_trained)
        mine = self._frozen | {s.name for s in self.shards if not s.parameter.requires_grad}
        self._frozen = set(self._world.union(mine)).difference(self._world.union(self._trained))
        self._base = {}  # or replaced weights would stay in memory
        for shard in self.shards:
            shard.parameter.requires_grad_(shard.name not in self._frozen)
        # Unless its input asks for gradients, a recomputed layer gets none, and a rank whose
        # experts are frozen would stay out of the others' backward exchange.
        needs_path = self.config.recompute_granularity is not None or self._world.ranks.ep_size > 1
        if needs_path and self.chunks[0].pre_process:
            self.chunks[0].embedding.register_forward_hook(_require_gradient)

    def compile_layers(self) -> None:
        """In place, so that no name changes. Layers that are alike share one compilation."""
        for module in self.layers().values():
            with experts_reversed([module]):
                wait_for_weights_ahead(module)
            module.compile(options=UNTUNED if self._world.ranks.tp_size > 1 else None)
            guard_on_hooks(module)

    @property
    def trainable_names(self) -> list[str]:
        return [name for name in self.shapes if name not in self._frozen]

    def maybe_unused(self) -> list[torch.nn.Parameter]:
        """This rank's parameters that a microbatch may leave without a gradient."""
        patched = () if self.uses_all_parameters else tuple(f"{name}." for name in self.patches)
        return [
            shard.parameter
            for shard in self.shards
            if shard.name.startswith(patched) or vars(shard.parameter).get(OWN_VALUES)
        ]

    def check_freezing(self) -> None:
        if not self.exposed:
            return
        for shard in self.shards:
            is_trained = shard.name not in self._frozen
            if shard.name in self.exposed and shard.parameter.requires_grad != is_trained:
                raise InputError(
                    f"a hook changed requires_grad of {shard.name}, after the optimizer was built. "
                    "Freeze parameters in on_model_built."
                )

    def buffer_spans(self) -> list[Span]:
        return [Span.of_tensor(WEIGHTS + name, buffer) for name, buffer in self.buffers()]

    def spans_to_save(self) -> Iterator[Span]:
        """The buffers, from one of the ranks that hold each. The optimizer saves the parameters."""
        for name, buffer in self.buffers():
            if self.groups.tp.rank() == 0 and replica_group(name, self.groups).rank() == 0:
                yield Span.of_tensor(WEIGHTS + name, buffer)

    def load(self, saved: SavedTensors, patches: Iterable[str]) -> None:
        """Check that a checkpoint holds this very model, and load its buffers."""
        if odd := sorted(stored_weights(saved.index) ^ self.weight_names):
            where = "no part of this run, but is in"
            if odd[0] in self.weight_names:
                where = "this run, but not in"
            raise InputError(
                f"{odd[0]} is in {where} {saved.path}. Keep the hooks that patch the model as they "
                "were, or start a new run with init_from."
            )
        self.check_has_patches(patches, saved.path)
        saved.fill(self.buffer_spans())

    def check_has_patches(self, patches: Iterable[str], checkpoint: Location) -> None:
        """A patch without weights of its own would otherwise go missing unnoticed."""
        # Counted, since two hooks may patch one module.
        if missing := list(Counter(patches) - Counter(self.patches)):
            raise InputError(
                f"{checkpoint} was trained with a patch on {missing[0]}. Add the hook that makes "
                "it (in `eval`, with --trust-code)."
            )

    def _check_same_call(self, pattern: str | None) -> None:
        if len(patterns := self._world.union([pattern])) > 1:
            odd = next(each for each in patterns if each)
            raise InputError(f"only some ranks patch {odd!r}. Call patch on every rank.")

    def _replace(
        self, names: Container[str], build: Callable[[torch.nn.Module], object], seed: int
    ) -> str | None:
        """Returns the first problem on this rank."""
        known = {id(shard.parameter) for shard in self.shards}
        for chunk in self.chunks:
            # Innermost first, since replacing a module moves those inside it.
            for local_name, module in reversed(list(chunk.named_modules())):
                if (name := self._name(chunk, local_name)) not in names:
                    continue
                # A second patch of one module must not draw the first one's numbers.
                repeats = [each for each in self.patches if each == name]
                try:
                    with self._world.private_randomness(), self.deferred_parameters.holding(module):
                        self._world.reseed(derive_seed(seed, "patch", name, *repeats))
                        gatherers = patching.context_gatherers(module)
                        replacement = self._checked(name, build(module), known)
                    if self._world.ranks.cp_size > 1:
                        patching.check_keeps_gatherers(gatherers, replacement)
                except InputError as error:
                    return f"{name}: {error}"
                patching.convert(replacement, self._world.device, self.config.params_dtype)
                chunk.set_submodule(local_name, replacement)
        return None

    def _name(self, chunk: Chunk, local_name: str) -> str:
        return global_name(chunk, local_name, self._world.ranks.ep_rank)

    def _checked(self, name: str, module: object, known: Container[int]) -> torch.nn.Module:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"`build` must return a module, not {module!r}.")
        if self.chunks[0].share_embeddings_and_output_weights:
            patching.check_keeps_tied_weight(name, module, EMBEDDING)
        is_split = patching.is_in_split_module(name) or self.is_inside_a_part(name)
        if self._world.ranks.tp_size > 1 and is_split:
            patching.check_gradients_are_whole(name, module, known)
        return module

    def _index_parameters(self) -> None:
        self.shards = []
        for chunk in self.chunks:
            for local_name, parameter in chunk.named_parameters():
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
                is_tied = local_name == OUTPUT and chunk.share_embeddings_and_output_weights
                name = EMBEDDING if is_tied else self._name(chunk, local_name)
                is_vocabulary = name in (OUTPUT, OUTPUT_BIAS) or (
                    name.startswith("embedding.") and parameter.tensor_model_parallel
                )
                rows = self.vocab_size if is_vocabulary else None
                # Megatron's marks, which torch's own modules and patches lack.
                if EXPERT.search(name) and self._world.ranks.ep_size > 1:
                    vars(parameter)["allreduce"] = False
                if self.config.sequence_parallel and patching.sees_part_of_a_row(
                    name, parameter, chunk
                ):
                    vars(parameter)["sequence_parallel"] = True
                self.shards.append(describe(name, parameter, self._world.ranks, rows))
        mine = (
            {shard.name: shard.shape for shard in self.shards},
            [name for name, _ in self.modules()],
            [name for name, _ in self.buffers()],
            declared_merges(self.modules()),
        )
        reports_for_stage = self.groups.expt_dp.rank() == self.groups.tp.rank() == 0
        reports = self._world.collect(mine if reports_for_stage else None)
        shapes, modules, buffers, merges = zip(*reports, strict=True)
        whole = ChainMap(*shapes)
        self.shapes = {name: whole[name] for name in sorted(whole, key=model_order)}
        self.module_names = sorted(set().union(*modules), key=model_order)
        self.weight_names = {*self.shapes, *itertools.chain(*buffers)}
        self.merges = dict(sorted(ChainMap(*merges).items()))


def _require_gradient(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        output.requires_grad_()
