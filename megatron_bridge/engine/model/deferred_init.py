"""Parameters with a shape and no storage, for a model too large for any one rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from megatron_bridge.engine.distributed.shards import Shard


class DeferredParameters(dict[int, Shard]):
    """The parameters that have no storage yet, by their identity, under their first names."""

    fill: Callable[[Shard], None]
    """Writes the first values of one that has been given storage."""

    @contextmanager
    def holding(self, module: torch.nn.Module) -> Iterator[None]:
        """A patch may read a module's weights, or edit them. Those that it leaves go again."""
        held = []
        for shard in filter(None, (self.get(id(each)) for each in module.parameters())):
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
    """Each module gives up its weights' storage on joining its parent, so one exists at a time."""

    def on_joining(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        for parameter in module.parameters(recurse=False) if module is not None else ():
            _free_storage(parameter, dtype, device)

    with register_module_module_registration_hook(on_joining):
        yield


def _free_storage(parameter: torch.nn.Parameter, dtype: torch.dtype, device: torch.device) -> None:
    """One zero stands for all its values. Unlike a meta tensor, it can get storage in place."""
    parameter.data = torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)
