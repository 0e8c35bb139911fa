"""`backend: torch`: the layers' FP8 products, and for how long a weight's cast is kept."""

import functools
from collections.abc import Container, Iterator
from contextlib import contextmanager

from torch import Tensor

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision import scaled_mm
from megatron_bridge.engine.low_precision.quantization import Linear, Quantization
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import RecipeError


class TorchBackend(Quantization):
    """A cast lasts for one step's passes, so no update, rollback or resume can outdate it."""

    def __init__(
        self,
        model: Model,
        precision: Precision,
        recipe: Recipe,
        world: World,
        exposed: Container[str],
    ) -> None:
        super().__init__(model, precision, recipe.seed, world)
        self._exposed, self._is_sharded = exposed, recipe.parallel.shard == "parameters"
        self._products = {
            linear: scaled_mm.ScaledProduct(
                linear.formats,
                is_compiled=model.kernels.is_compiled,
                rows_vary=_is_expert(linear),
            )
            for linear in self._linears
        }
        for linear, product in self._products.items():
            product.install(linear.module)
        self._kept: list[Linear] = []
        self._check()

    def finish_weights(self) -> None:
        if self._is_sharded:  # each rank would keep a cast of the whole model
            return
        # The hook that made a patch may edit its weights between microbatches.
        patched = tuple(f"{name}." for name in self._model.patches)
        self._kept = [each for each in self._linears if not f"{each.name}.".startswith(patched)]

    @contextmanager
    def training(self, step: int, bus: Bus) -> Iterator[None]:
        for linear in self._kept:
            self._products[linear].keep_weight(functools.partial(self._is_constant, linear))
        try:
            with super().training(step, bus):
                yield
        finally:
            for linear in self._kept:
                self._products[linear].keep_weight(None)

    def _is_constant(self, linear: Linear, weight: Tensor) -> bool:
        """A hook that holds a weight may edit it at any time, through `.data` without a trace."""
        return weight is linear.module.weight and f"{linear.name}.weight" not in self._exposed

    def _check(self) -> None:
        """One layer of each kind, against its plain formula. A collective."""
        problem = None
        try:
            for linear in {_is_expert(each): each for each in self._linears}.values():
                dtype, device = self._model.config.params_dtype, self._world.device
                scaled_mm.compare(self._products[linear], linear.formats, dtype, device)
        except Exception as error:  # the compiler and cuBLAS raise many kinds
            problem = f"on rank {self._world.ranks.rank}: {str(error).strip().rstrip('.')}"
        if problem := next(filter(None, self._world.gather_objects(problem)), None):
            raise RecipeError(
                f"FP8 by torch fails {problem}. Remove hooks.mixed_precision.fp8 and backend, or "
                "choose another backend."
            )


def _is_expert(linear: Linear) -> bool:
    return bool(getattr(linear.module, "is_expert", False))
