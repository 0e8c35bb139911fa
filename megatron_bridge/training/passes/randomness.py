"""Gives a hook's code random numbers of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron_bridge.engine.distributed.world import World
from megatron_bridge.seeds import generators_restored, seed_generators


@contextmanager
def seeded(world: World, seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and restore them afterwards."""
    with generators_restored(), world.private_randomness():
        seed_generators(seed)
        world.reseed(seed)
        yield
