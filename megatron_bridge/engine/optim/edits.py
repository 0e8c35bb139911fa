"""Lets a function change whole gradients or weights, once each, on the ranks that own them."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from megatron_bridge.core.matrices import Matrix
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.whole_matrices import Values, WholeMatrices
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed

Edit = Callable[[str, Tensor], Tensor]


class WholeEdits:
    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        slots: Sequence[OptimizerSlice],
        is_replicated: bool,
        world: World,
    ) -> None:
        self._world = world

        @functools.lru_cache(maxsize=1024)
        def routes(names: tuple[str, ...]) -> WholeMatrices:
            stateless = {Matrix(name, shapes[name]): 0 for name in names}
            return WholeMatrices(world, stateless, slots, is_replicated)

        self._routes = routes

    def apply(self, names: Sequence[str], values: Values, edit: Edit, seed: int) -> None:
        """A collective."""

        def edit_bucket(wholes: dict[Matrix, Tensor]) -> None:
            for matrix, whole in wholes.items():
                self._world.reseed(derive_seed(seed, matrix.name))
                result = _checked(matrix, edit(matrix.name, whole))
                if result is not whole:  # it may still overlap it, as a transpose does
                    whole.copy_(result.detach().clone())

        with self._world.private_randomness():
            self._routes(tuple(names)).apply(edit_bucket, values)


def _checked(matrix: Matrix, result: object) -> Tensor:
    if isinstance(result, Tensor) and result.shape == matrix.shape:
        return result
    found = f"one shaped {tuple(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.40}"
    raise InputError(
        f"an edit of {matrix.name} must return a tensor shaped {matrix.shape}, not {found}."
    )
