"""The layer spec: where our kernels, or Transformer Engine's layers, enter Megatron's model."""

from collections.abc import Iterable

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import layers as stock
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_bridge.engine.kernels.choice import ConfigWithKernels
from megatron_bridge.engine.low_precision import transformer_engine
from megatron_bridge.engine.model.layers.attention import FusedAttention, RotarySelfAttention
from megatron_bridge.engine.model.layers.linear import ColumnParallelLinear, RowParallelLinear
from megatron_bridge.engine.model.layers.mlp import GatedMLP, SharedExpert
from megatron_bridge.engine.model.layers.moe import Experts, MoE
from megatron_bridge.engine.model.layers.norms import Norm
from megatron_bridge.engine.model.layers.transformer_layer import Layer

_LINEARS = {
    stock.ColumnParallelLinear: ColumnParallelLinear,
    stock.RowParallelLinear: RowParallelLinear,
}


def block_spec(
    config: ConfigWithKernels,
    has_experts: Iterable[bool],
    is_causal: bool,
    *,
    is_custom: bool = False,
) -> TransformerBlockSubmodules:
    """The spec of one chunk's layers. `has_experts` says for each whether it is an MoE layer.

    A custom model may set any of Megatron's options, so it keeps Megatron's forward passes.
    """
    layers = []
    for is_moe in has_experts:
        layers.append(_megatrons_layer(config, is_causal))
        if not is_custom:
            _use_kernels(layers[-1], config, is_moe)
    block = TransformerBlockSubmodules(layers, Norm)
    uses_engine = config.transformer_impl == "transformer_engine"
    classes = transformer_engine.counterparts(Norm) if uses_engine else _LINEARS
    transformer_engine.replace_classes(block, classes)
    return block


def _megatrons_layer(config: ConfigWithKernels, is_causal: bool) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(normalization=config.normalization)
    attention = layer.submodules.self_attention
    attention.params["attn_mask_type"] = AttnMaskType.causal if is_causal else AttnMaskType.no_mask
    # Passed in the spec, since a custom model may build the layer with a config of its own.
    kernels = {"kernels": config.kernels}
    attention.submodules.core_attention = ModuleSpec(FusedAttention, params=kernels)
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = Norm
    return layer


def _use_kernels(layer: ModuleSpec, config: ConfigWithKernels, is_moe: bool) -> None:
    layer.module = Layer
    layer.submodules.self_attention.module = RotarySelfAttention
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    if is_moe:
        experts, shared = (ModuleSpec(each, submodules=linears) for each in (Experts, SharedExpert))
        layer.submodules.mlp = ModuleSpec(MoE, submodules=MoESubmodules(experts, shared))
    elif config.gated_linear_unit:
        layer.submodules.mlp = ModuleSpec(GatedMLP, submodules=linears)
