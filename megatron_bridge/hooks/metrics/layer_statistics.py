"""Hooks that log statistics by layer: norms, activations, and FP8 or FP4 quantisation error."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from pydantic import Field

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.config.units import Interval
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.names import unmatched
from megatron_bridge.errors import InputError, RecipeError

if TYPE_CHECKING:
    from torch import Tensor

_LAYER = re.compile(r"embedding|decoder\.final_layernorm|output_layer|(.*\.)?\d+")


class LayerStatistics(Hook):
    """Log each layer's gradient norm, weight norm and activation RMS.

    The metrics are `layer/<name>/grad_norm`, `/weight_norm` and `/activation_rms`.
    """

    every: Interval | None = Interval(100)
    """The interval between measurements. Nothing is measured in the other steps."""
    modules: Names = ("*",)
    """Globs that limit the layers whose activations are measured."""
    layers: Names = ()
    """Globs of the modules to report on in place of the default layers, such as `"*.mlp"`. If
    matches are nested, the outermost is used."""
    groups: dict[str, Names] = Field(default_factory=dict)
    """Named groups of parameters, given by globs. Each gets a gradient norm and a weight norm."""

    _members: dict[str, list[str]] = {}  # noqa: RUF012
    """The parameters of each layer and group."""
    _activations: "dict[str, Tensor]" = {}  # noqa: RUF012
    """Each layer's sum of squares and count of values in this step, still on the device."""

    def layer_of(self, parameter: str) -> str | None:
        """The name of the outermost layer that contains `parameter`, or None."""
        around = _modules_around(parameter)
        for name in around:
            is_layer = _matches(name, self.layers) if self.layers else _LAYER.fullmatch(name)
            if is_layer:
                return name
        if self.layers:
            return None
        return around[-1] if around else parameter

    def wants_output_of(self, name: str) -> bool:
        """Skip experts that are not layers here, since a watched expert cannot use grouped GEMM."""
        handles_more = type(self).on_module_output is not LayerStatistics.on_module_output
        if handles_more or not EXPERT.search(f"{name}."):
            return True
        return self.layer_of(f"{name}.weight") == name

    def counted(self, event: events.ModuleOutput) -> "Tensor":
        """The mask of tokens whose activations count, `[samples, seq_length]`: the loss mask."""
        return event.batch.loss_mask != 0

    def on_train_start(self, event: events.TrainStart) -> None:
        names = event.run.parameter_shapes
        self._members = {}
        for name in names:
            if (layer := self.layer_of(name)) is not None:
                self._members.setdefault(layer, []).append(name)
        if problems := list(self._problems(names)):
            raise RecipeError(*problems)
        for group, patterns in self.groups.items():
            self._members[group] = [name for name in names if _matches(name, patterns)]

    def on_step_start(self, event: events.StepStart) -> None:
        self._activations = {}

    def on_module_output(self, event: events.ModuleOutput) -> None:
        is_layer = event.name in self._members and event.name not in self.groups
        if is_layer and event.output.is_floating_point():
            sums = _squares_and_count(event.output, event.sample_axis, self.counted(event))
            self._activations[event.name] = sums + self._activations.get(event.name, 0)

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        if event.run.ranks.is_main:
            norms = event.norms()
            for layer, names in self._members.items():
                event.run.log(f"layer/{layer}/grad_norm", math.hypot(*(norms[n] for n in names)))

    def on_step_end(self, event: events.StepEnd) -> None:
        import torch

        run, squares = event.run, event.run.weight_squares()
        for layer, names in self._members.items():
            share = torch.stack([squares[name] for name in names]).sum().sqrt()
            run.log(f"layer/{layer}/weight_norm", share, reduce="norm")
        # A mean comes out right whether tensor-parallel ranks hold copies of an output or slices.
        for layer, (total, count) in self._activations.items():
            rms = (total / count).sqrt()
            run.log(f"layer/{layer}/activation_rms", rms, reduce="rms", weight=count)

    def _problems(self, names: Collection[str]) -> Iterator[str]:
        modules = dict.fromkeys(module for name in names for module in _modules_around(name))
        for problem in unmatched(self.layers, modules or names, "module with parameters"):
            yield f"layers: {problem}"
        for group, patterns in self.groups.items():
            if group in self._members:
                yield f"groups.{group}: a layer has this name. Choose another."
            if not patterns:
                yield f'groups.{group}: give a pattern, such as "*norm*".'
            for problem in unmatched(patterns, names, "parameter"):
                yield f"groups.{group}: {problem}"


def _modules_around(parameter: str) -> list[str]:
    """The names of the modules that contain `parameter`, outermost first."""
    return list(itertools.accumulate(parameter.split(".")[:-1], "{}.{}".format))


def _matches(name: str, patterns: Names) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _squares_and_count(output: "Tensor", sample_axis: int, counted: "Tensor") -> "Tensor":
    import torch

    if sample_axis == 1 and output.dim() > 1:
        output = output.transpose(0, 1)
    if output.shape[: counted.dim()] != counted.shape:
        by_sample = counted.reshape(len(counted), -1).any(1)
        if output.shape[:1] == by_sample.shape:
            counted = by_sample
        elif output.shape[:1] == (counted.numel(),):
            counted = counted.flatten()
        else:  # the same for all samples, as a table of positions is
            output, counted = output[None], by_sample.any()[None]
    values = output.reshape(*counted.shape, -1)
    wide = torch.promote_types(values.dtype, torch.float32)
    norms = torch.linalg.vector_norm(values, dim=-1, dtype=wide).double()
    count = counted.sum(dtype=torch.float64) * values.shape[-1]
    return torch.stack([norms.where(counted, 0.0).square().sum(), count])


class QuantizationStatistics(Hook):
    """Log the underflow, quantisation error and scales of each FP8 or FP4 layer's tensors.

    The metrics are `quantization/<layer>/<operand>/underflow`, `/error`, `/scale_min` and
    `/scale_max`.
    """

    every: Interval | None = Interval(100)
    """The interval between measurements."""

    def layer_of(self, linear: str) -> str:
        """The layer under which a linear module is reported. Return `linear` to report each."""
        return ".".join(linear.split(".")[:3])

    def on_train_start(self, event: events.TrainStart) -> None:
        if not event.run.precision.is_quantized:
            raise InputError(
                "no layer is quantised. Set hooks.mixed_precision.fp8 or fp4, or remove this hook."
            )

    def on_tensor_quantized(self, event: events.TensorQuantized) -> None:
        log = event.run.log
        prefix = f"quantization/{self.layer_of(event.name)}/{event.operand}"
        values, rounded, scales = event.values, event.rounded, event.scales
        # Weighted by their denominators, ratios of parts add up to the ratio of the whole.
        nonzero = values.count_nonzero()
        log(f"{prefix}/underflow", (nonzero - rounded.count_nonzero()) / nonzero, weight=nonzero)
        squares = values.double().square().sum()
        error = ((rounded - values).double().square().sum() / squares).sqrt()
        log(f"{prefix}/error", error, reduce="rms", weight=squares)
        used = scales > 0
        smallest = scales.where(used, math.inf).min()
        log(f"{prefix}/scale_min", smallest, reduce="min", weight=used.any())
        log(f"{prefix}/scale_max", scales.max(), reduce="max", weight=used.any())
