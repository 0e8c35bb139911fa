"""`backend: emulated`: fp32 matmuls whose operands are rounded to FP8 or FP4, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_bridge.core.bus import Bus
from megatron_bridge.core.precision import Operand, Precision
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision.formats import OPERANDS, Format, hadamard_transform
from megatron_bridge.engine.low_precision.quantization import (
    Quantization,
    QuantizedLinear,
    QuantizedMatmul,
)
from megatron_bridge.engine.model.model import Model


class EmulatedMatmul(QuantizedMatmul):
    def __init__(self, formats: dict[Operand, Format]) -> None:
        self.formats = formats
        self.generator: torch.Generator | None = None
        self.scales: Tensor | None = None
        """With delayed scaling, the scale of each operand."""
        self.seen: Tensor | None = None
        """With delayed scaling, collects each operand's amax during a training step."""

    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _emulated_linear(inputs, weight, self)

    def round(self, operand: Operand, matrix: Tensor) -> Tensor:
        place = OPERANDS.index(operand)
        if self.seen is not None:
            self.seen[place].clamp_(min=matrix.abs().max())
        scale = None if self.scales is None else self.scales[place]
        return self.formats[operand].round(matrix, scale, self.generator).values


class _EmulatedLinear(torch.autograd.Function):
    """Each of the three matmuls rounds its own operands, in blocks along the axis it sums over."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, matmul: EmulatedMatmul) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.matmul = matmul
        rows = matmul.round("input", inputs.flatten(0, -2)).reshape(inputs.shape)
        return (rows @ matmul.round("weight", weight).T).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        matmul, gradient = ctx.matmul, gradient.flatten(0, -2)
        grad_inputs = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_inputs = matmul.round("gradient", gradient) @ matmul.round("weight", weight.T).T
            grad_inputs = grad_inputs.to(inputs.dtype).view(inputs.shape)
        if ctx.needs_input_grad[1]:
            left, right = gradient.T, inputs.flatten(0, -2).T
            if matmul.formats["input"].dtype is None:
                left, right = hadamard_transform(left), hadamard_transform(right)
            grad_weight = matmul.round("gradient", left) @ matmul.round("input", right).T
            grad_weight = grad_weight.to(weight.dtype)
        return grad_inputs, grad_weight, None


_emulated_linear: Callable[[Tensor, Tensor, EmulatedMatmul], Tensor] = _EmulatedLinear.apply


class EmulatedBackend(Quantization):
    """Delayed scales are updated once per step from the amax over all ranks, in any layout."""

    def __init__(self, model: Model, precision: Precision, seed: int, world: World) -> None:
        super().__init__(model, precision, seed, world)
        self._matmuls = {linear: EmulatedMatmul(linear.formats) for linear in self._linears}
        for linear, matmul in self._matmuls.items():
            matmul.install(linear.module)
        self._histories: dict[QuantizedLinear, Tensor] = {}
        self.load_scaling(lambda key: None, precision)
        delayed = sorted(name for name in self._writers if precision.scheme_of(name) == "delayed")
        self._all_seen = torch.zeros(len(delayed), len(OPERANDS), device=world.device)
        self._seen = dict(zip(delayed, self._all_seen, strict=True))

    @contextmanager
    def training(self, step: int, bus: Bus) -> Iterator[None]:
        generator = self._generator("rounding", step)
        self._all_seen.zero_()
        for linear, matmul in self._matmuls.items():
            matmul.generator, matmul.seen = generator, self._seen.get(linear.name)
        with super().training(step, bus):
            yield
        for matmul in self._matmuls.values():
            matmul.seen = None
        if self._seen:
            self._update_scales()

    def _update_scales(self) -> None:
        self._world.maximise(self._all_seen.nan_to_num_(nan=torch.inf, posinf=torch.inf))
        for linear, history in self._histories.items():
            seen = self._seen[linear.name]
            # An overflow, or a step in which an expert had no tokens, stays out of the history.
            longer = torch.cat([seen[None], history[:-1]])
            self._set_scaling(linear, longer.where(seen.isfinite() & (seen > 0), history), None)

    def _scaling(self, linear: QuantizedLinear) -> dict[str, Tensor]:
        return {"amax_history": self._histories[linear]}

    def _set_scaling(self, linear: QuantizedLinear, history: Tensor, scales: Tensor | None) -> None:
        self._histories[linear] = history
        self._matmuls[linear].scales = self._scales_from(linear, history)

    def _delayed_scale(self, linear: QuantizedLinear, operand: Operand) -> Tensor:
        scales = self._matmuls[linear].scales
        assert scales is not None
        return scales[OPERANDS.index(operand)]
