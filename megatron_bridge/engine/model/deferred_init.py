"""Deferred initialisation for ZeRO-3: parameters without storage, for a model no rank can hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from megatron_bridge.engine.distributed.shards import Shard


class DeferredParameters(dict[int, Shard]):
    """The parameters that have no storage yet, keyed by `id`, with their names before any patch."""

    fill: Callable[[Shard], None]
    """Writes a parameter's initial values, once it has storage."""

    @contextmanager
    def holding(self, module: torch.nn.Module) -> Iterator[None]:
        """Materialize a module's weights for a patch. Those it does not edit are freed again."""
        held = []
        for shard in [self[id(each)] for each in module.parameters() if id(each) in self]:
            shard.parameter.data = shard.parameter.data.new_zeros(shard.parameter.shape)
            self.fill(shard)
            held.append((shard.parameter, shard.parameter.detach().clone()))
        try:
            yield
        finally:
            for parameter, before in held:
                if parameter.dtype == before.dtype and torch.equal(parameter, before):
                    _free_storage(parameter, before.dtype, before.device)
                else:
                    del self[id(parameter)]


@contextmanager
def deferred_init(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Free each module's weights when it is added to its parent, so few exist at any time."""

    def on_joining(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None:
            for parameter in module.parameters(recurse=False):
                _free_storage(parameter, dtype, device)

    with register_module_module_registration_hook(on_joining):
        yield


def _free_storage(parameter: torch.nn.Parameter, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the data with one expanded zero. Unlike a meta tensor, it can be refilled later."""
    parameter.data = torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)
