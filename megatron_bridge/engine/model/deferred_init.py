"""Deferred initialisation for ZeRO-3: parameters without storage, for a model no rank can hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from megatron_bridge.engine.distributed.shards import Shard

OWN_VALUES = "keeps_own_values"
"""Marks a parameter that keeps the values from its module's constructor."""

_is_paused = ContextVar("is_paused", default=False)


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
                    free_storage(parameter, before.dtype, before.device)
                else:
                    del self[id(parameter)]


@contextmanager
def deferred_init(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Free each module's weights when it is added to its parent, so few exist at any time."""

    def on_joining(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is None or _is_paused.get():
            return
        for parameter in module.parameters():
            is_free = not any(parameter.stride())
            if not (vars(parameter).get(OWN_VALUES) or (is_free and parameter.dtype == dtype)):
                free_storage(parameter, dtype, device)

    with register_module_module_registration_hook(on_joining):
        yield


@contextmanager
def keeping_storage() -> Iterator[None]:
    """For a user's constructor, which may write to its weights."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def free_storage(parameter: torch.nn.Parameter, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the data with one expanded zero. Unlike a meta tensor, it can be refilled later."""
    parameter.data = torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)
