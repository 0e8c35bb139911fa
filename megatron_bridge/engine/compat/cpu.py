"""Lets Megatron-Core, which assumes CUDA, run on the CPU with Gloo.

In Megatron's modules, the name `torch` is bound to a proxy that returns the CPU where they ask for
a GPU, and replaces the collectives that Gloo gets wrong. Users' code sees the real `torch`.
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
from megatron.core.distributed import param_and_grad_buffer as ddp_buffers
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as fsdp_buffers
from megatron.core.tensor_parallel import mappings, random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from megatron_bridge.engine.compat import versions


def _all_gather_uneven(parts: list[torch.Tensor], mine: torch.Tensor, group: Any) -> None:
    """Gloo's all-gather needs parts of equal size, but MoE experts get different token counts."""
    parts[group.rank()].copy_(mine)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _reduce_scatter_uneven(mine: torch.Tensor, parts: list[torch.Tensor], group: Any) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    mine.copy_(total.split([len(part) for part in parts])[group.rank()])


def _all_gather_uncoalesced(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
) -> Any:
    """A blocking `all_gather_into_tensor` that a coalescing manager does not intercept.

    A Gloo group's two threads write the name of each finished operation into one string, without
    a lock. A coalesced gather's name is long enough to be on the heap, and may be freed twice.
    """
    parts = list(output_tensor.view(group.size(), -1))
    work: Any = dist.all_gather(parts, input_tensor.view(-1), group=group, async_op=True)
    work.wait()
    return work


_CPU = torch.device("cpu")
_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")


class _ModuleProxy(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, _original=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._original, name)
        return value


class _NoOp:
    """Replaces a CUDA stream or event. Work on the CPU is finished when its call returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> type["_NoOp"]:
        return _NoOp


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


_TORCH = _ModuleProxy(
    torch,
    device=_DeviceType("device", (), {}),
    cuda=_ModuleProxy(
        torch.cuda,
        current_device=lambda: _CPU,
        is_current_stream_capturing=lambda: False,
        stream=nullcontext,
        nvtx=_NoOp(),
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        **dict.fromkeys(
            ("Stream", "Event", "current_stream", "default_stream", "synchronize", "empty_cache"),
            _NoOp,
        ),
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


def _to_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    """Megatron's version converts only GPU tensors, but the all-to-all needs sizes as numbers."""
    return tensor.numpy() if as_numpy and isinstance(tensor, torch.Tensor) else tensor


def _with_collectives(**replacements: Any) -> ModuleType:
    return _ModuleProxy(_TORCH, distributed=_ModuleProxy(dist, **replacements))


class _MeshOnCpu:
    @staticmethod
    def from_group(groups: Any, device_type: str, **options: Any) -> DeviceMesh:
        return DeviceMesh.from_group(groups, "cpu", **options)


_REPLACEMENTS: list[tuple[ModuleType, str, object]] = [
    (random, "_get_cuda_rng_state", _get_rng_state),
    (random, "_set_cuda_rng_state", _set_rng_state),
    (versions.FSDP_ADAPTER, "DeviceMesh", _MeshOnCpu),
    (ddp_buffers, "dist_all_gather_func", _all_gather_uncoalesced),
    (fsdp_buffers, "torch", _with_collectives(all_gather_into_tensor=_all_gather_uncoalesced)),
    (
        mappings,
        "torch",
        _with_collectives(all_gather=_all_gather_uneven, reduce_scatter=_reduce_scatter_uneven),
    ),
    (token_dispatcher, "maybe_move_tensor_to_cpu", _to_host),
    # Where Transformer Engine is installed the router uses its GEMM, which needs a GPU.
    (moe_utils, "te_general_gemm", None),
]


def _needs_proxy(name: str) -> bool:
    # The fusions are compiled, and the compiler must see the real torch.
    return name.startswith("megatron.core") and ".fusions." not in name


def _swap_torch(module: ModuleType, old: ModuleType, new: ModuleType) -> None:
    if vars(module).get("torch") is old:
        vars(module)["torch"] = new


def _swap_everywhere(old: ModuleType, new: ModuleType) -> None:
    for name, module in list(sys.modules.items()):
        if _needs_proxy(name):
            _swap_torch(module, old, new)


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _swap_torch(module, torch, _TORCH)


class _LateImports(MetaPathFinder):
    """Adapts the modules that Megatron imports inside functions, after the run has started."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _needs_proxy(name) else None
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
        for module, name, replacement in _REPLACEMENTS:
            undo.enter_context(patch.object(module, name, replacement))
        yield


class TensorsPassAsCuda(TorchFunctionMode):
    """Fakes `.cuda()` and `.type()` for Megatron's constructors. The proxy cannot reach methods."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **(kwargs or {}))
