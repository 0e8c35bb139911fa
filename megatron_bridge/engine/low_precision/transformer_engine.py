"""`backend: transformer_engine`: its layers in the spec, each layer's format, and the scales."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.quantization.quant_config import MatchContext, QuantizationConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from megatron_bridge.core.precision import Operand, Precision
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision.formats import OPERANDS
from megatron_bridge.engine.low_precision.quantization import Quantization, QuantizedLinear
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError

# Where a layer's `fp8_meta` and `quantizers` keep each operand.
_PLACES = {
    "input": ("scaling_fwd", 0),
    "weight": ("scaling_fwd", 1),
    "gradient": ("scaling_bwd", 0),
}


def replace_classes(spec: Any, replacements: Mapping[type, type]) -> None:
    """Replace classes in place, at any depth of a layer spec. Subclasses are replaced too."""
    if isinstance(spec, list):
        parts: dict[Any, Any] = dict(enumerate(spec))
    elif isinstance(spec, functools.partial):
        parts = spec.keywords
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        parts = vars(spec)
    else:
        return
    for key, part in parts.items():
        if isinstance(part, type):
            parts[key] = next((n for old, n in replacements.items() if issubclass(part, old)), part)
        else:
            replace_classes(part, replacements)


@functools.cache
def counterparts(norm: type) -> dict[type, type]:
    """Transformer Engine's classes. Not its fused norm and linear, which renames parameters."""
    from megatron.core.extensions import transformer_engine as te

    return {
        norm: te.TENorm,
        ColumnParallelLinear: _marked(te.TEColumnParallelLinear, split_axis=0),
        RowParallelLinear: _marked(te.TERowParallelLinear, split_axis=1),
    }


def _marked(base: Any, split_axis: int) -> type:
    def initialise(self: Any, input_size: int, *arguments: Any, **options: Any) -> None:
        base.__init__(self, input_size, *arguments, **options)
        self.input_size = input_size  # adapters read it, as on Megatron's own layers
        # Transformer Engine is not told that an expert is split, but checkpoints must know.
        self.weight.partition_dim = split_axis
        if split_axis == 0 and self.use_bias:
            vars(self.bias).update(tensor_model_parallel=True, partition_dim=0)

    return type(base.__name__, (base,), {"__init__": initialise})


def override_of(name: str, precision: Precision) -> QuantizationConfig | None:
    """Megatron's override for a linear layer whose format differs from the whole model's."""
    scheme = precision.scheme_of(name)
    if scheme == (precision.fp8_recipe if precision.fp8 else precision.fp4):
        return None
    settings = {
        "transformer_engine_config_type": "TEQuantizationParams",
        "training_recipe": {"fp4_quantization_recipe": scheme} if scheme else {},
    }
    return QuantizationConfig(settings, MatchContext(name, None), scheme or "unquantized")


class TransformerEngineBackend(Quantization):
    """Saves the scales as tensors, since Transformer Engine's own `_extra_state` is a pickle."""

    def __init__(self, model: Model, precision: Precision, seed: int, world: World) -> None:
        from transformer_engine.pytorch.quantization import FP8GlobalStateManager

        super().__init__(model, precision, seed, world)
        FP8GlobalStateManager.reset()  # or it would go on reducing an earlier run's tensors
        # Not by `config.quant_recipe`, whose patterns see each chunk's layers counted from 0.
        for name, module in model.modules():
            if finish_init := getattr(module, "finish_init", None):
                finish_init(override_of(name, precision))
        with torch.no_grad(), get_fp8_context(model.config):
            for linear in self._linears if precision.quantized_params else self._delayed:
                linear.module.init_fp8_metadata()  # before the first pass, so that it can be loaded

    def finish_weights(self) -> None:
        """Quantise the weights last: a slice of a quantised tensor cannot be written to."""
        if not self.precision.quantized_params:
            return
        trained = set(self._model.trainable_names)
        if not any(f"{name}.weight" in trained for name in self._writers):
            raise InputError(
                "quantized_params is for trained weights, and FP8 has none. Remove it."
            )
        self._model.config.fp8_param = True
        for linear in self._linears:
            if f"{linear.name}.weight" in trained:  # a frozen one has no master weights to save
                _keep_only_quantized(linear.module)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Evaluation does not update the scales, but its amax would enter their next update.
        seen = [_history(linear, operand)[:1] for linear in self._delayed for operand in OPERANDS]
        before = [each.clone() for each in seen]
        yield
        for each, values in zip(seen, before, strict=True):
            each.copy_(values)

    def _scaling(self, linear: QuantizedLinear) -> dict[str, Tensor]:
        # Transformer Engine's first row is for the current pass. The others are oldest first.
        history = torch.stack([_history(linear, operand) for operand in OPERANDS], 1).flip(0)
        history[-1] = 0
        scales = torch.stack([self._delayed_scale(linear, operand) for operand in OPERANDS])
        return {"amax_history": history, "scales": scales}

    def _set_scaling(self, linear: QuantizedLinear, history: Tensor, scales: Tensor | None) -> None:
        scales = self._scales_from(linear, history) if scales is None else scales
        history[-1] = 0
        # In place, since the quantizers and the reduction hold views.
        for place, operand in enumerate(OPERANDS):
            _history(linear, operand).copy_(history[:, place].flip(0))
            self._delayed_scale(linear, operand).copy_(scales.where(scales > 0, 1.0)[place])

    def _delayed_scale(self, linear: QuantizedLinear, operand: Operand) -> Tensor:
        direction, place = _PLACES[operand]
        scale: Tensor = linear.module.fp8_meta[direction].scale[place]
        return scale


def _history(linear: QuantizedLinear, operand: Operand) -> Tensor:
    direction, place = _PLACES[operand]
    history: Tensor = linear.module.fp8_meta[direction].amax_history[:, place]
    return history


def _keep_only_quantized(module: Any) -> None:
    """Leave the layer as `quantized_model_init` would have, with the same `Parameter` object."""
    direction, place = _PLACES["weight"]
    weight, quantizer = module.weight, module.quantizers[direction][place]
    quantizer.set_usage(rowwise=True, columnwise=True)
    quantizer.internal = False
    with torch.no_grad():
        quantized = torch.nn.Parameter(quantizer(weight.detach()))
    # Megatron's optimizer makes the master weights from these, and then clears them.
    exact = [weight.detach().to("cpu", copy=True)]
    vars(quantized).update(
        vars(weight),
        get_high_precision_init_val=lambda: exact[0],
        clear_high_precision_init_val=exact.clear,
    )
    torch.utils.swap_tensors(weight, quantized)
    module.primary_weights_in_fp8 = True
