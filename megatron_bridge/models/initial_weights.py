"""Weight initialisation that depends only on the seed and the name, not on layout or device."""

import itertools
import math
import os
import socket
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.layers.parts import FEEDS_THE_RESIDUAL
from megatron_bridge.seeds import derive_seed

# Each tile of a matrix has its own random stream, so a rank draws little more than its slice.
_TILE = 256
_FEEDS_THE_RESIDUAL = ("linear_proj.weight", "linear_fc2.weight")


def threads_for_drawing(world: World) -> int:
    """This rank's cores, divided among the ranks that may run on them. A collective."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = affinity(0) if affinity else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    places = world.gather_objects((host, cores))
    sharing = sum(1 for its_host, its_cores in places if its_host == host and its_cores & cores)
    return max(1, len(cores) // sharing)


def initialise(shard: Shard, config: ModelConfig, seed: int, threads: int = 1) -> None:
    values = shard.parameter.detach().zero_()  # the vocabulary's padding stays zero
    for offset, box in shard.views(values):
        box.copy_(initial_box(shard, offset, box.shape, config, seed, threads))


def initial_box(
    shard: Shard,
    offset: tuple[int, ...],
    shape: tuple[int, ...],
    config: ModelConfig,
    seed: int,
    threads: int = 1,
) -> torch.Tensor:
    """GPT-2's scheme: normal matrices, smaller where they feed the residual stream."""
    name = shard.name
    if len(shape) != 2:
        is_gain = name.endswith("weight") and not config.traits.zero_centered_gamma
        return torch.full(shape, 1.0 if is_gain else 0.0, device="cpu")
    std = config.init_method_std
    if name.endswith(_FEEDS_THE_RESIDUAL) or vars(shard.parameter).get(FEEDS_THE_RESIDUAL):
        std /= math.sqrt(2 * config.num_layers)
    return _normal_box(derive_seed(seed, "weights", name), std, offset, shape, threads)


def _normal_box(
    seed: int, std: float, offset: tuple[int, ...], shape: tuple[int, ...], threads: int
) -> torch.Tensor:
    """A box cut from an unbounded matrix of normal values that `seed` determines."""
    (top, left), (height, width) = offset, shape
    rows = range(top // _TILE, math.ceil((top + height) / _TILE))
    columns = range(left // _TILE, math.ceil((left + width) / _TILE))
    tiles = np.empty((len(rows), _TILE, len(columns), _TILE), np.float32)

    def draw(places: list[tuple[int, int]]) -> None:
        for row, column in places:  # NumPy releases the GIL for both the draw and the product
            generator = np.random.default_rng([seed, row, column])
            normal = generator.standard_normal((_TILE, _TILE), np.float32)
            tile = tiles[row - rows.start, :, column - columns.start]
            np.multiply(normal, np.float32(std), out=tile)

    places = list(itertools.product(rows, columns))
    if (threads := min(threads, len(places))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(draw, (places[first::threads] for first in range(threads))))
    else:
        draw(places)
    covered = torch.from_numpy(tiles).view(len(rows) * _TILE, -1)
    return covered.narrow(0, top % _TILE, height).narrow(1, left % _TILE, width)


_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_leaf", "requires_grad", "grad")
# Any function that is not listed counts as reading the values.
_READS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.requires_grad_,
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.__len__,
    Tensor.is_floating_point,
    Tensor.is_complex,
    torch._has_compatible_shallow_copy_type,
}


class LazyInit(TorchFunctionMode):
    """For a resume: in this context, a weight is initialised only if a hook uses its values."""

    def __init__(self, draw: Callable[[Shard], None]) -> None:
        super().__init__()
        self._draw = draw
        self._undrawn: dict[int, Shard] = {}

    def defer(self, shard: Shard) -> None:
        shard.parameter.detach().zero_()  # nothing is loaded into the vocabulary's padding
        self._undrawn[id(shard.parameter)] = shard

    def finish(self, to_be_loaded: Container[int]) -> None:
        """Initialise the weights that will not be loaded: a hook may keep a module it replaced."""
        for identity, shard in self._undrawn.items():
            if identity not in to_be_loaded:
                self._draw(shard)
        self._undrawn = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # `Module.to` makes the next two calls for each parameter, also where nothing changes.
        if function == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
            return None
        if function is Tensor.to:
            if id(args[0]) in self._undrawn and function(*args, **kwargs) is not args[0]:
                self._draw_among([args[0]])
        elif function not in _READS_NO_VALUES:
            self._draw_among(tree_leaves((args, kwargs)))
        return function(*args, **kwargs)

    def _draw_among(self, values: list[object]) -> None:
        for value in values:
            if shard := self._undrawn.pop(id(value), None):
                self._draw(shard)
