"""The hook that measures FP8 and FP4 quantisation error by layer."""

import math

from megatron_bridge.config.units import Interval
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import InputError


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
