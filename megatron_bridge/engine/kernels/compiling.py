"""Turns a plain formula into a kernel."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# A formula is compiled for each shape and type that it meets, and torch would stop at eight.
_MOST_VARIANTS = 256
UNTUNED: dict[str, Any] = {"deterministic": True}
"""For what tensor-parallel ranks each compute for themselves, and never compare."""


def compiled(
    formula: Callable[P, T], *, any_rows: bool = False, same_on_all_ranks: bool = False
) -> Callable[P, T]:
    """The kernel stands outside autograd, so that training and evaluation share it.

    Shapes are static. Otherwise the kernel, and the order of its sums, would depend on the shapes
    that came before, and a resumed run would differ. `any_rows` frees the first axis alone.

    On a GPU each process tunes a sum's blocks by timing them, unless it is `same_on_all_ranks`.
    """

    @functools.cache
    def kernel() -> Callable[..., T]:  # not at import, since loading the compiler takes seconds
        return torch.compile(formula, dynamic=False, options=UNTUNED if same_on_all_ranks else None)

    def prepared(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        argument = argument.detach()
        if any_rows:
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        return argument

    @functools.wraps(formula)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():  # a whole layer is, and takes the formula in
            return formula(*args, **kwargs)
        function = kernel()
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            return function(*map(prepared, args), **kwargs)

    return run


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` lacks for this device, if anything."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type == "cuda":
        return None if has_triton() else "Triton is not installed, or does not support this GPU"
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "there is no C++ compiler"
    return None
