"""FP8 and FP4 matmuls in the linear layers: by torch, by Transformer Engine, or emulated."""

from collections.abc import Container

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision.emulated import EmulatedBackend
from megatron_bridge.engine.low_precision.quantization import Quantization
from megatron_bridge.engine.low_precision.settings import (
    check,
    optimizer_options,
    transformer_options,
)
from megatron_bridge.engine.low_precision.torch_backend import TorchBackend
from megatron_bridge.engine.low_precision.transformer_engine import TransformerEngineBackend
from megatron_bridge.engine.model.model import Model

__all__ = ["Quantization", "check", "optimizer_options", "quantize", "transformer_options"]


def quantize(
    model: Model, precision: Precision, recipe: Recipe, world: World, exposed: Container[str]
) -> Quantization:
    """Switch the layers that `precision` names to their low-precision formats. A collective.

    `exposed` names the parameters that hooks hold, and grows as hooks ask for more.
    """
    if not precision.is_quantized:
        return Quantization(model, precision, recipe.seed, world)
    if precision.backend == "torch":
        return TorchBackend(model, precision, recipe, world, exposed)
    backend = TransformerEngineBackend if precision.uses_transformer_engine else EmulatedBackend
    return backend(model, precision, recipe.seed, world)
