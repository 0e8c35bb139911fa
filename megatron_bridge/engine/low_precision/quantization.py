"""What the FP8 and FP4 backends share: the quantised layers, their scaling state, their event."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megatron_bridge.core import events
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.precision import Operand, Precision, Scheme
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision.formats import OPERANDS, Format, scale_for
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed

Read = Callable[[str], Tensor | None]
"""Reads a tensor of a checkpoint's scaling state by its key, or returns None."""


class QuantizedMatmul(ABC):
    """Replaces a linear layer's `_forward_impl`, with the same tensor-parallel collectives."""

    @abstractmethod
    def multiply(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`inputs @ weight.T`, differentiable. `inputs` has at least one row."""

    def install(self, layer: Any) -> None:
        if hasattr(layer, "quantized_matmul"):
            layer.quantized_matmul = self
        else:  # Megatron's own class, in a user's model
            layer._forward_impl = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: Any,
        **_: Any,
    ) -> Tensor:
        if sequence_parallel:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=tp_group)
        elif allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=tp_group)
        # An expert may have no tokens. Its weight must still get a gradient, of zeros.
        output = self.multiply(input, weight) if input.numel() else input @ weight.T
        return output if bias is None else output + bias


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """One of this rank's quantised linear layers."""

    name: str
    module: Any
    scheme: Scheme
    formats: dict[Operand, Format]


class Quantization:
    """The base class of the backends. A run without FP8 or FP4 uses it directly."""

    def __init__(self, model: Model, precision: Precision, seed: int, world: World) -> None:
        self.precision, self._model, self._seed, self._world = precision, model, seed, world
        self._linears: list[QuantizedLinear] = []
        for name, module in model.modules():
            if scheme := precision.scheme_of(name):
                formats = {operand: Format.of(scheme, operand, precision) for operand in OPERANDS}
                self._linears.append(QuantizedLinear(name, module, scheme, formats))
        self._delayed = [each for each in self._linears if each.scheme == "delayed"]
        self._writers: dict[str, int] = {}
        """The whole model's quantised layers, each with the first rank that holds it."""
        if precision.is_quantized:
            for rank, names in enumerate(world.gather_objects([e.name for e in self._linears])):
                self._writers = dict.fromkeys(names, rank) | self._writers
            if not self._writers:
                raise InputError(
                    "fp8 and fp4 are for Megatron's transformer layers, and this model has none. "
                    "Remove them from hooks.mixed_precision."
                )

    def finish_weights(self) -> None:
        """Called after the weights are loaded and patched, before the optimizer is built."""

    @contextmanager
    def training(self, step: int, bus: Bus) -> Iterator[None]:
        """The context around a step's forward and backward passes. A collective."""
        with ExitStack() as watching:
            if self._linears and bus.subscribers(events.TensorQuantized):
                generator = self._generator("watching", step)
                for linear in self._linears:
                    report = functools.partial(self._report, bus, step, generator, linear)
                    watch = functools.partial(_watch, report)
                    watching.enter_context(linear.module.register_forward_hook(watch, prepend=True))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A context whose forward passes do not affect the scales."""
        yield

    def scaling_to_write(self) -> dict[str, Tensor]:
        """The delayed-scaling state that this rank saves, under keys that no layout changes."""
        return {
            f"{linear.name}/{key}": tensor.contiguous()
            for linear in self._delayed
            if self._writers[linear.name] == self._world.ranks.rank
            for key, tensor in self._scaling(linear).items()
        }

    def load_scaling(self, read: Read, saved: Precision) -> None:
        """Restore the delayed-scaling state. A layer that the checkpoint lacks starts afresh."""
        now = self.precision
        length = now.fp8_amax_history_len
        same_meaning = (saved.fp8, saved.fp8_margin) == (now.fp8, now.fp8_margin)
        for linear in self._delayed:
            history = torch.zeros(length, len(OPERANDS), device=self._world.device)
            if (stored := read(f"{linear.name}/amax_history")) is not None:
                history[: len(stored)] = stored[:length]
            scales = read(f"{linear.name}/scales") if same_meaning else None
            self._set_scaling(linear, history, scales)

    def _scaling(self, linear: QuantizedLinear) -> dict[str, Tensor]:
        """`amax_history` (newest row first, a column per operand), and any `scales` to save."""
        raise NotImplementedError

    def _set_scaling(self, linear: QuantizedLinear, history: Tensor, scales: Tensor | None) -> None:
        raise NotImplementedError

    def _delayed_scale(self, linear: QuantizedLinear, operand: Operand) -> Tensor:
        """The scale that is currently used for `operand`."""
        raise NotImplementedError

    def _scales_from(self, linear: QuantizedLinear, history: Tensor) -> Tensor:
        """A scale for each operand, or 0 for an operand with no history."""
        amax = history.amax(0) if self.precision.fp8_amax_compute_algo == "max" else history[0]
        limits = [linear.formats[operand].largest for operand in OPERANDS]
        scales = [scale_for(each, limit) for each, limit in zip(amax, limits, strict=True)]
        return torch.stack(scales).div_(2**self.precision.fp8_margin)

    def _generator(self, purpose: str, step: int) -> torch.Generator:
        """A separate generator for stochastic rounding, so that dropout is not affected."""
        seed = derive_seed(self._seed, purpose, step, self._world.ranks.rank)
        return torch.Generator(self._world.device).manual_seed(seed)

    @torch.no_grad()
    def _report(
        self,
        bus: Bus,
        step: int,
        generator: torch.Generator,
        linear: QuantizedLinear,
        operand: Operand,
        tensor: Tensor,
    ) -> None:
        if not tensor.numel():  # an expert without tokens
            return
        values = tensor.detach().float().flatten(0, -2)
        scale = self._delayed_scale(linear, operand) if linear.scheme == "delayed" else None
        rounded, scales = linear.formats[operand].round(values, scale, generator)
        with self._world.private_randomness():
            bus.emit(
                events.TensorQuantized,
                step=step,
                name=linear.name,
                operand=operand,
                values=values,
                rounded=rounded,
                scales=scales,
            )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _watch(
    report: Callable[[Operand, Tensor], None], module: Any, inputs: tuple[Tensor, ...], output: Any
) -> None:
    is_recomputing = torch._C._current_graph_task_id() != -1
    if not is_recomputing:
        report("input", inputs[0])
        report("weight", module.weight)
    if output[0].requires_grad:
        output[0].register_hook(functools.partial(report, "gradient"))
