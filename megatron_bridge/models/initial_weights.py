"""Initial weights that depend on the seed and a parameter's name, and on no layout or device."""

import itertools
import math

import numpy as np
import torch

from megatron_bridge.config.model import ModelConfig
from megatron_bridge.core.seeds import derive_seed
from megatron_bridge.engine.shards import Shard

# Each tile of a matrix has its own random stream, so a rank draws little more than its slice.
_TILE = 256
_FEEDS_THE_RESIDUAL = ("linear_proj.weight", "linear_fc2.weight")


def initialise(shard: Shard, config: ModelConfig, seed: int) -> None:
    values = shard.parameter.detach().zero_()  # the vocabulary's padding stays zero
    for offset, box in shard.views(values):
        box.copy_(initial_box(shard.name, offset, box.shape, config, seed))


def initial_box(
    name: str, offset: tuple[int, ...], shape: tuple[int, ...], config: ModelConfig, seed: int
) -> torch.Tensor:
    """GPT-2's scheme: normal matrices, smaller where they feed the residual stream."""
    if len(shape) == 1:
        is_norm_gain = name.endswith("weight")
        return torch.full(shape, float(is_norm_gain))
    std = config.init_method_std
    if name.endswith(_FEEDS_THE_RESIDUAL):
        std /= math.sqrt(2 * config.num_layers)
    return _normal_box(derive_seed(seed, "weights", name), *offset, *shape).mul_(std)


def _normal_box(seed: int, top: int, left: int, height: int, width: int) -> torch.Tensor:
    """A box of the endless random matrix that `seed` stands for."""
    rows = range(top // _TILE, -(-(top + height) // _TILE))
    columns = range(left // _TILE, -(-(left + width) // _TILE))
    tiles = np.empty((len(rows), _TILE, len(columns), _TILE), np.float32)
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        generator = np.random.default_rng([seed, row, column])
        tiles[i, :, j] = generator.standard_normal((_TILE, _TILE), np.float32)
    covered = torch.from_numpy(tiles).view(len(rows) * _TILE, -1)
    return covered.narrow(0, top % _TILE, height).narrow(1, left % _TILE, width)
