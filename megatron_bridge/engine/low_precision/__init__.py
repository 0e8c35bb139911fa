"""FP8 and FP4 in the layers' linear products, by Transformer Engine or emulated."""

from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.low_precision.emulated import Emulated
from megatron_bridge.engine.low_precision.quantization import Quantization
from megatron_bridge.engine.low_precision.settings import (
    check,
    optimizer_options,
    transformer_options,
)
from megatron_bridge.engine.low_precision.transformer_engine import TransformerEngine
from megatron_bridge.engine.model import Model
from megatron_bridge.engine.world import World

__all__ = ["Quantization", "check", "optimizer_options", "quantize", "transformer_options"]


def quantize(model: Model, precision: Precision, seed: int, world: World) -> Quantization:
    """Put the layers that `precision` names into their formats. A collective."""
    if not precision.is_quantized:
        return Quantization(model, precision, seed, world)
    backend = TransformerEngine if precision.uses_transformer_engine else Emulated
    return backend(model, precision, seed, world)
