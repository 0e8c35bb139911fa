"""`backend: torch`: FP8 matmuls by `torch._scaled_mm`, with per-tensor current scaling."""

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.precision import Operand, Precision
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.compiled import compile_formula, missing_compiler
from megatron_bridge.engine.kernels.gradient_buffers import gradient_buffer
from megatron_bridge.engine.low_precision.emulated import EmulatedMatmul
from megatron_bridge.engine.low_precision.formats import OPERANDS, Format
from megatron_bridge.engine.low_precision.quantization import (
    Quantization,
    QuantizedLinear,
    QuantizedMatmul,
)
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import RecipeError

_LEAST_CAPABILITY = (8, 9)
# cuBLAS takes FP8 matrices only in multiples of this.
_MULTIPLE = 16
# As a fraction of the rounding error itself. A wrong layout or scale is off by far more.
_TOLERANCE = 0.2
_RESULTS = ("output", "input's gradient", "weight's gradient")


class Cast(NamedTuple):
    """A matrix in FP8. cuBLAS sums only along contiguous rows, so a transpose is a copy."""

    rows: Tensor | None
    columns: Tensor | None
    inverse_scale: Tensor


def _cast(
    matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Scale and cast to FP8. Non-finite values become NaN, so that the step is still skipped."""
    largest, amax = torch.finfo(dtype).max, matrix.abs().amax().double()
    # In fp64, since a compiled fp32 division is inexact, and ties would round differently.
    scale = (largest / amax).clamp(max=torch.finfo(torch.float32).max).float()
    scale = scale.where(amax != 0, 1.0)
    fp8 = (matrix.float() * scale).clamp(-largest, largest).to(dtype)
    return fp8 if by_rows else None, fp8.T.contiguous() if by_columns else None, 1 / scale


_compiled_cast = compile_formula(_cast)
_compiled_cast_of_any_rows = compile_formula(_cast, any_rows=True)


class ScaledMatmul(QuantizedMatmul):
    """Set `rows_vary` for an MoE expert, whose number of tokens changes with every microbatch."""

    def __init__(
        self, formats: dict[Operand, Format], *, is_compiled: bool = False, rows_vary: bool = False
    ) -> None:
        self._formats = formats
        self._cast_weight = self._cast_rows = _compiled_cast if is_compiled else _cast
        if is_compiled and rows_vary:
            self._cast_rows = _compiled_cast_of_any_rows
        self._may_keep: Callable[[Tensor], bool] | None = None
        self._kept: Cast | None = None

    def keep_weight(self, is_constant: Callable[[Tensor], bool] | None) -> None:
        """Cache the weight's FP8 cast while `is_constant(weight)`. None turns the cache off."""
        self._may_keep, self._kept = is_constant, None

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        needs_columns = weight.requires_grad and torch.is_grad_enabled()
        return _scaled_linear(inputs, weight, self, needs_columns)

    def cast(self, operand: Operand, matrix: Tensor, *, by_rows: bool, by_columns: bool) -> Cast:
        rows, columns = matrix.shape
        matrix = matrix.detach()
        if rows % _MULTIPLE or columns % _MULTIPLE:  # zeros change neither the scale nor a sum
            matrix = F.pad(matrix, (0, -columns % _MULTIPLE, 0, -rows % _MULTIPLE))
        cast = self._cast_weight if operand == "weight" else self._cast_rows
        dtype = self._formats[operand].dtype
        assert dtype is not None
        return Cast(*cast(matrix.contiguous(), dtype, by_rows, by_columns))

    def cast_weight(self, weight: Tensor, *, by_rows: bool) -> Cast:
        if self._may_keep is None or not self._may_keep(weight):
            return self.cast("weight", weight, by_rows=by_rows, by_columns=not by_rows)
        if self._kept is None:
            self._kept = self.cast("weight", weight, by_rows=True, by_columns=True)
        return self._kept


def _scaled_mm(
    left: tuple[Tensor | None, Tensor],
    right: tuple[Tensor | None, Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    """`left @ right.T`, unpadded to `shape`. Each side is an FP8 matrix and its inverse scale."""
    (a, scale_a), (b, scale_b) = left, right
    assert a is not None
    assert b is not None
    padded = torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast_accum)
    result = padded[: torch.Size(shape[:-1]).numel(), : shape[-1]].contiguous()
    return result.view(shape).detach()  # a view could not be edited in place


class _ScaledLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, matmul: ScaledMatmul, needs_columns: bool
    ) -> Tensor:
        x = matmul.cast("input", inputs.flatten(0, -2), by_rows=True, by_columns=needs_columns)
        w = matmul.cast_weight(weight, by_rows=True)
        ctx.save_for_backward(x.columns, x.inverse_scale)
        # Saving the cast would, under FSDP, keep every layer's weight until the backward pass.
        ctx.weight, ctx.matmul, ctx.shape = weight, matmul, inputs.shape
        shape = (*inputs.shape[:-1], len(weight))
        # As in Transformer Engine, only the forward matmul uses fast accumulation.
        return _scaled_mm(
            (x.rows, x.inverse_scale), (w.rows, w.inverse_scale), shape, inputs.dtype, True
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, matmul = ctx.weight, ctx.matmul
        grad_inputs = grad_weight = None
        needs_inputs, needs_weight = ctx.needs_input_grad[:2]
        g = matmul.cast(
            "gradient", gradient.flatten(0, -2), by_rows=needs_inputs, by_columns=needs_weight
        )
        if needs_inputs:
            w = matmul.cast_weight(weight, by_rows=False)
            grad_inputs = _scaled_mm(
                (g.rows, g.inverse_scale), (w.columns, w.inverse_scale), ctx.shape, gradient.dtype
            )
        if needs_weight:
            grad_weight = _scaled_mm(
                (g.columns, g.inverse_scale), ctx.saved_tensors, weight.shape, weight.dtype
            )
            if (total := gradient_buffer(weight)) is not None:
                total.add_(grad_weight)  # `_scaled_mm` cannot accumulate
                grad_weight = None
        return grad_inputs, grad_weight, None, None


_scaled_linear: Callable[[Tensor, Tensor, ScaledMatmul, bool], Tensor] = _ScaledLinear.apply


def why_unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_capability(device)
    if found >= _LEAST_CAPABILITY:
        return None
    return "FP8 needs compute capability {}.{}, and the GPU has {}.{}".format(
        *_LEAST_CAPABILITY, *found
    )


def check(device: torch.device) -> None:
    """Raise, with the reason, unless FP8 works on `device` as a run would use it by default."""
    if reason := why_unavailable(device):
        raise RuntimeError(reason)
    precision = Precision(fp8="hybrid", backend="torch")
    formats = {operand: Format.of("current", operand, precision) for operand in OPERANDS}
    is_compiled = device.type == "cuda" and missing_compiler(device) is None
    compare(ScaledMatmul(formats, is_compiled=is_compiled), formats, torch.bfloat16, device)


def compare(
    matmul: ScaledMatmul, formats: dict[Operand, Format], dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless the output and both gradients match the emulation's, on a small input."""
    generator = torch.Generator("cpu").manual_seed(0)
    inputs, weight, gradient = (
        torch.randn(shape, generator=generator, device="cpu").to(device, dtype)
        for shape in [(40, 128), (96, 128), (40, 96)]  # 40 rows need padding
    )

    @torch.enable_grad()
    def three_results(multiply: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        output = multiply(inputs.requires_grad_(), weight.requires_grad_())
        gradients = torch.autograd.grad(output, (inputs, weight), gradient)
        return [each.detach().float() for each in (output, *gradients)]

    ours, plain = three_results(matmul.multiply), three_results(EmulatedMatmul(formats).multiply)
    unrounded = three_results(F.linear)
    for name, found, emulated, exact in zip(_RESULTS, ours, plain, unrounded, strict=True):
        error = (found - emulated).norm()
        if not error <= _TOLERANCE * (exact - emulated).norm():
            raise RuntimeError(
                f"the {name} differs from its plain formula by {error / emulated.norm():.1%}"
            )


class TorchBackend(Quantization):
    """A weight's cast is cached for one step, so no update, rollback or resume makes it stale."""

    def __init__(
        self,
        model: Model,
        precision: Precision,
        recipe: Recipe,
        world: World,
        exposed: Container[str],
    ) -> None:
        super().__init__(model, precision, recipe.seed, world)
        self._exposed = exposed
        self._is_sharded = recipe.parallel.shard == "parameters"
        self._matmuls: dict[QuantizedLinear, ScaledMatmul] = {}
        for linear in self._linears:
            self._matmuls[linear] = ScaledMatmul(
                linear.formats, is_compiled=model.kernels.is_compiled, rows_vary=_is_expert(linear)
            )
            self._matmuls[linear].install(linear.module)
        self._kept: list[QuantizedLinear] = []
        self._check()

    def finish_weights(self) -> None:
        if self._is_sharded:  # each rank would keep a cast of the whole model
            return
        # The hook that made a patch may edit its weights between microbatches.
        patched = tuple(f"{name}." for name in self._model.patches)
        self._kept = [each for each in self._linears if not f"{each.name}.".startswith(patched)]

    @contextmanager
    def training(self, step: int, bus: Bus) -> Iterator[None]:
        for linear in self._kept:
            self._matmuls[linear].keep_weight(functools.partial(self._is_constant, linear))
        try:
            with super().training(step, bus):
                yield
        finally:
            for linear in self._kept:
                self._matmuls[linear].keep_weight(None)

    def _is_constant(self, linear: QuantizedLinear, weight: Tensor) -> bool:
        """A hook that holds a weight may edit it at any time, undetectably through `.data`."""
        return weight is linear.module.weight and f"{linear.name}.weight" not in self._exposed

    def _check(self) -> None:
        """Compare one dense layer and one expert layer with the emulation. A collective."""
        problem = None
        try:
            for linear in {_is_expert(each): each for each in self._linears}.values():
                dtype, device = self._model.config.params_dtype, self._world.device
                compare(self._matmuls[linear], linear.formats, dtype, device)
        except Exception as error:  # the compiler and cuBLAS raise many kinds
            problem = f"on rank {self._world.ranks.rank}: {str(error).strip().rstrip('.')}"
        if problems := [each for each in self._world.gather_objects(problem) if each]:
            raise RecipeError(
                f"FP8 by torch fails {problems[0]}. Remove hooks.mixed_precision.fp8 and backend, "
                "or choose another backend."
            )


def _is_expert(linear: QuantizedLinear) -> bool:
    return bool(getattr(linear.module, "is_expert", False))
