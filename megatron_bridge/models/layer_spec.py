"""The layer spec: where our modules, users' or Transformer Engine's enter Megatron's model."""

import functools
from collections.abc import Iterable
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import layers as stock
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.moe import MoEConfig
from megatron_bridge.engine.kernels.choice import ConfigWithKernels
from megatron_bridge.engine.low_precision import transformer_engine
from megatron_bridge.engine.model.layers.attention import RotarySelfAttention
from megatron_bridge.engine.model.layers.core_attention import FusedAttention
from megatron_bridge.engine.model.layers.latent_attention import LatentAttention, LatentSubmodules
from megatron_bridge.engine.model.layers.linear import ColumnParallelLinear, RowParallelLinear
from megatron_bridge.engine.model.layers.mlp import GatedMLP, SharedExpert
from megatron_bridge.engine.model.layers.moe import Experts, MoE
from megatron_bridge.engine.model.layers.norms import Norm
from megatron_bridge.engine.model.layers.parts import PARTS, PartPlace
from megatron_bridge.engine.model.layers.router import GeneralRouter
from megatron_bridge.engine.model.layers.transformer_layer import Layer
from megatron_bridge.models.rope import table_of

_LINEARS = {
    stock.ColumnParallelLinear: ColumnParallelLinear,
    stock.RowParallelLinear: RowParallelLinear,
}


class LayerSpecs:
    """Writes the specs of a recipe's layers."""

    def __init__(self, recipe: Recipe, config: ConfigWithKernels, groups: Any) -> None:
        self._model, self._seed, self._config = recipe.model, recipe.seed, config
        self._groups = groups
        uses_engine = config.transformer_impl == "transformer_engine"
        self._classes = transformer_engine.counterparts(Norm) if uses_engine else _LINEARS

    def block(self, layers: Iterable[int]) -> TransformerBlockSubmodules:
        """A custom model may set any of Megatron's options, so it keeps Megatron's passes."""
        spec_of = self._our_layer if self._model.is_built_in else self._megatrons_layer
        final_norm = self._norm(None, "final_layernorm")
        block = TransformerBlockSubmodules([spec_of(number) for number in layers], final_norm)
        transformer_engine.replace_classes(block, self._classes)
        return block

    def _megatrons_layer(self, number: int) -> ModuleSpec:
        layer = get_gpt_layer_local_spec(normalization=self._config.normalization)
        parts, attention = layer.submodules, layer.submodules.self_attention
        is_causal = not self._model.is_encoder
        mask = AttnMaskType.causal if is_causal else AttnMaskType.no_mask
        attention.params["attn_mask_type"] = mask
        # Passed in the spec, since a custom model may build the layer with a config of its own.
        fused = ModuleSpec(FusedAttention, params={"kernels": self._config.kernels})
        attention.submodules.core_attention = self._part("core_attention", number) or fused
        parts.input_layernorm = self._norm(number, "input_layernorm")
        parts.pre_mlp_layernorm = self._norm(number, "pre_mlp_layernorm")
        if self._config.qk_layernorm:
            attention.submodules.q_layernorm = self._norm(number, "q_layernorm")
            attention.submodules.k_layernorm = self._norm(number, "k_layernorm")
        return layer

    def _our_layer(self, number: int) -> ModuleSpec:
        model, layer = self._model, self._megatrons_layer(number)
        layer.module, parts = Layer, layer.submodules
        if model.norm_placement != "pre":
            names = "post_attention_layernorm", "post_mlp_layernorm"
            layer.params["post_norms"] = [self._norm(number, name) for name in names]
        if model.norm_placement == "post":
            parts.input_layernorm = parts.pre_mlp_layernorm = IdentityOp
        attention = self._part("attention", number)
        parts.self_attention = attention or self._attention(number, parts.self_attention)
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        if model.moe is not None and model.moe.has_experts(number):
            parts.mlp = _experts(model.moe, linears)
        elif own := self._part("mlp", number):
            parts.mlp = own
        elif model.has_swiglu:
            parts.mlp = ModuleSpec(GatedMLP, submodules=linears)
        return layer

    def _attention(self, number: int, megatrons: ModuleSpec) -> ModuleSpec:
        model, table = self._model, table_of(self._model, number)
        if model.multi_latent_attention is None:
            megatrons.module = RotarySelfAttention
            megatrons.params |= {
                "table": table,
                "has_bias": model.has_attention_bias,
                "norms_across_heads": model.qk_layernorm_across_heads,
            }
            return megatrons
        submodules = LatentSubmodules(
            column=ColumnParallelLinear,
            row=RowParallelLinear,
            core_attention=megatrons.submodules.core_attention,
            q_layernorm=self._norm(number, "q_layernorm"),
            kv_layernorm=self._norm(number, "kv_layernorm"),
        )
        params = {"sizes": model.multi_latent_attention, "table": table}
        return ModuleSpec(LatentAttention, params=params, submodules=submodules)

    def _norm(self, layer: int | None, name: str) -> Any:
        return self._part("norm", layer, name) or self._classes.get(Norm, Norm)

    def _part(self, kind: str, layer: int | None, name: str | None = None) -> ModuleSpec | None:
        """The spec of the class that `model.layers` has for this kind of part, if any."""
        if kind not in self._model.parts:
            return None
        table = None if layer is None else table_of(self._model, layer)
        place = PartPlace(self._model, self._seed, self._groups, layer, name or kind, table)
        return ModuleSpec(PARTS[kind], params={"place": place})


def _experts(moe: MoEConfig, linears: MLPSubmodules) -> ModuleSpec:
    experts, shared = (ModuleSpec(each, submodules=linears) for each in (Experts, SharedExpert))
    submodules = MoESubmodules(experts, shared)
    if GeneralRouter.is_needed_for(moe):
        submodules.router = functools.partial(GeneralRouter, moe=moe)
    return ModuleSpec(MoE, submodules=submodules)
