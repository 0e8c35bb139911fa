"""Lets Megatron-Core, which assumes CUDA, run on the CPU with Gloo.

Megatron's modules get a stand-in for their name `torch` that answers "the CPU" where they ask for
a GPU. The real `torch` is never changed, so users' code sees the machine as it is.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import optimizer
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.tensor_parallel import mappings, random
from megatron.core.transformer.moe import token_dispatcher
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from megatron_bridge.engine import compat

_CPU = torch.device("cpu")
_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")


class _StandIn(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, _original=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._original, name)
        return value


class _Idle:
    """A stream or an event. Work on the CPU is done when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> type["_Idle"]:
        return _Idle


class _DeviceType(type):
    """`torch.device`, as a constructor and in `isinstance`."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.device)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and _is_cuda(args[0]) else torch.device(*args, **kwargs)


def _is_cuda(device: object) -> bool:
    return str(device).startswith("cuda")


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _get_rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    torch.set_rng_state(state)


_TORCH = _StandIn(
    torch,
    device=_DeviceType("device", (), {}),
    cuda=_StandIn(
        torch.cuda,
        current_device=lambda: _CPU,
        is_current_stream_capturing=lambda: False,
        stream=nullcontext,
        nvtx=_Idle(),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        **dict.fromkeys(
            ("Stream", "Event", "current_stream", "default_stream", "synchronize", "empty_cache"),
            _Idle,
        ),
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


def _to_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    """Megatron's own converts only what it finds on a GPU, and an all-to-all needs numbers."""
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor


def _gather_uneven(parts: list[torch.Tensor], mine: torch.Tensor, group: Any) -> None:
    """Gloo's own takes parts of one size, and experts get different numbers of tokens."""
    parts[group.rank()].copy_(mine)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _scatter_uneven(mine: torch.Tensor, parts: list[torch.Tensor], group: Any) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    mine.copy_(total.split([len(part) for part in parts])[group.rank()])


_TORCH_FOR_MAPPINGS = _StandIn(
    _TORCH, distributed=_StandIn(dist, all_gather=_gather_uneven, reduce_scatter=_scatter_uneven)
)


def _coalesced_at_once(group: Any, async_ops: bool = False) -> Any:
    """FSDP resizes its buffers while gathers run, and here no stream keeps the two in order."""
    return dist.distributed_c10d._coalescing_manager(group, async_ops=False)


class _MeshOnCpu:
    @staticmethod
    def from_group(groups: Any, device_type: str, **options: Any) -> DeviceMesh:
        return DeviceMesh.from_group(groups, "cpu", **options)


def _needs_stand_in(name: str) -> bool:
    # The fusions are compiled, and the compiler must see the real torch.
    return name.startswith("megatron.core") and ".fusions." not in name


def _swap_torch(module: ModuleType, old: ModuleType, new: ModuleType) -> None:
    if vars(module).get("torch") is old:
        vars(module)["torch"] = new


def _swap_everywhere(old: ModuleType, new: ModuleType) -> None:
    for name, module in list(sys.modules.items()):
        if _needs_stand_in(name):
            _swap_torch(module, old, new)


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _swap_torch(module, torch, _TORCH)


class _LateImports(MetaPathFinder):
    """Megatron imports some of its modules inside functions, after the first sweep."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _needs_stand_in(name) else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _AdaptingLoader(name, spec.loader.path)
        return spec


@contextmanager
def megatron_on_cpu() -> Iterator[None]:
    with ExitStack() as undo:
        finder = _LateImports()
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        _swap_everywhere(torch, _TORCH)
        undo.callback(_swap_everywhere, _TORCH, torch)
        undo.enter_context(patch.object(random, "_get_cuda_rng_state", _get_rng_state))
        undo.enter_context(patch.object(random, "_set_cuda_rng_state", _set_rng_state))
        undo.enter_context(patch.object(compat.FSDP_ADAPTER, "DeviceMesh", _MeshOnCpu))
        undo.enter_context(
            patch.object(param_and_grad_buffer, "_coalescing_manager", _coalesced_at_once)
        )
        undo.enter_context(patch.object(mappings, "torch", _TORCH_FOR_MAPPINGS))
        undo.enter_context(patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _to_host))
        # Transformer Engine's and Apex's Adam, where they are installed, run on CUDA alone.
        undo.enter_context(patch.object(optimizer, "USING_PYTORCH_OPTIMIZER", True))
        yield


class TensorsPassAsCuda(TorchFunctionMode):
    """Megatron's constructors call `.cuda()` and test `.type()`: methods, beyond a stand-in."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **(kwargs or {}))
