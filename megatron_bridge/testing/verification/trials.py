"""The ways in which a recipe is run again, each of which should change nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.testing.verification.shrinking import MICRO_BATCH_SIZE, changed


@dataclass(frozen=True)
class Layout:
    nproc: int = 1
    parallel: dict[str, Any] = field(default_factory=dict)
    micro_batch_size: int = MICRO_BATCH_SIZE

    def applied_to(self, recipe: Recipe, is_plain: bool) -> Recipe:
        model, parallel = recipe.model, recipe.parallel.model_dump() | self.parallel
        chunks, depth = parallel["pp"] * parallel["vpp"], model.num_layers
        if depth > chunks and depth % chunks:
            parallel["layers_per_chunk"] = [len(range(n, depth, chunks)) for n in range(chunks)]
        if model.moe is not None and parallel["tp"] > 1:
            parallel["sequence_parallel"] = True
        changes = {"parallel": parallel, "train.micro_batch_size": self.micro_batch_size}
        if is_plain and model.dropout:
            changes["model.dropout"] = 0
        if is_plain and model.moe is not None:  # the other kind depends on the microbatch
            changes["model.moe.router_load_balancing_type"] = "seq_aux_loss"
        return changed(recipe, changes)


ONE_RANK, TWO_REPLICAS = Layout(), Layout(2)


@dataclass(frozen=True)
class Trial:
    name: str
    layout: Layout
    resumes_in: Layout | None = None
    """If it is stopped halfway."""
    is_plain: bool = True
    is_optional: bool = False
    """Whether the model or a hook may refuse it, as a layout that the recipe does not ask for."""
    advice: str = ""

    @property
    def is_exact(self) -> bool:
        return self.resumes_in == self.layout

    @property
    def reference(self) -> Layout:
        return self.layout if self.is_exact else ONE_RANK


_RESUME = (
    "Whatever a hook needs from earlier steps belongs in state_dict and load_state_dict. "
    "Only the main rank's is saved, so it must be the same on all."
)
_MICROBATCHES = (
    "What it does depends on how the batch is cut. Work on each token or sample alone, weight a "
    "logged mean by its count, and take step-wide figures from GradientsReady or StepEnd."
)
_RANKS = (
    "Each rank has its own hook, and sees only its own {}. Reduce through run.log, "
    "or take figures from the step-level events, which are the same on all ranks."
)


def trials_of(recipe: Recipe, small: Recipe) -> Iterator[Trial]:
    """The cheapest first."""
    yield Trial("stopped and resumed", ONE_RANK, ONE_RANK, advice=_RESUME)
    yield Trial("another micro-batch size", Layout(micro_batch_size=1), advice=_MICROBATCHES)
    yield Trial("2 data-parallel ranks", TWO_REPLICAS, advice=_RANKS.format("samples"))
    is_plain_module = isinstance(small.model, CustomModelConfig) and small.model.hidden_size == 1
    if not is_plain_module:
        for name, parallel, part in (
            ("2 tensor-parallel ranks", {"tp": 2}, "slices of the weights"),
            ("2 pipeline stages of 2 chunks", {"pp": 2, "vpp": 2}, "layers"),
        ):
            yield Trial(name, Layout(2, parallel), is_optional=True, advice=_RANKS.format(part))
    own, name = _own_layout(recipe)
    if own.parallel:
        yield Trial(name, own, advice=_RANKS.format("part of the work"))
    yield Trial("stopped on 2 ranks, resumed on 1", TWO_REPLICAS, ONE_RANK, advice=_RESUME)
    name = f"stopped and resumed on {name}, in the recipe's precision"
    yield Trial(name, own, own, is_plain=False, advice=_RESUME)


def _own_layout(recipe: Recipe) -> tuple[Layout, str]:
    """The recipe's kinds of parallelism, with two ranks for each."""
    parallel = recipe.parallel
    halved = {key: min(getattr(parallel, key), 2) for key in ("tp", "pp", "vpp", "cp", "ep")}
    parallel = parallel.model_copy(update=halved | {"layers_per_chunk": None})
    stated = parallel.model_dump(exclude_defaults=True, exclude={"distributed_timeout_minutes"})
    if not stated.keys() - {"overlap_grad_reduce"}:
        return TWO_REPLICAS, "2 ranks"
    nproc = parallel.fewest_ranks * (2 if parallel.fewest_ranks <= 2 else 1)
    nproc = 2 if parallel.replica_size == 1 else nproc
    settings = ", ".join(f"{key}={str(value).lower()}" for key, value in stated.items())
    layout = Layout(nproc, stated, micro_batch_size=1)
    return layout, f"{nproc} ranks with {settings}"
