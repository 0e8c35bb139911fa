"""Names the kernels that a built model runs on, for the summary and for checkpoints."""

from dataclasses import asdict

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.chunk import Chunk
from megatron_bridge.engine.model.layers.attention import RotarySelfAttention
from megatron_bridge.engine.model.layers.core_attention import FusedAttention
from megatron_bridge.engine.model.layers.mlp import GatedMLP, SharedExpert
from megatron_bridge.engine.model.layers.moe import MoE, experts_of
from megatron_bridge.engine.model.layers.norms import LayerNorm, RMSNorm
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import RecipeError


def kernels_in_use(model: Model, recipe: Recipe, world: World) -> dict[str, str]:
    """The kernel of each part of the model, after hooks have patched it. A collective."""
    chunk = model.chunks[0]
    is_built_in = isinstance(chunk, Chunk)
    modules = [module for _, module in model.modules()]

    def has(*kinds: type) -> bool:
        return any(isinstance(module, kinds) for module in modules)

    are_grouped = [experts.are_grouped() for experts in experts_of(model.chunks)]
    mine = {
        "loss": is_built_in or chunk.ends_in_hidden_states,
        "norm": is_built_in and has(RMSNorm, LayerNorm),
        "swiglu": has(GatedMLP, SharedExpert) or any(are_grouped),
        "rotation": has(RotarySelfAttention) and chunk.position_embedding_type == "rope",
        "attention": has(FusedAttention),
        "packed_attention": has(FusedAttention),
        "experts": has(MoE),
        "weight_gradients": model.kernels.weight_gradients != "in_place",
    }
    parts, grouping = zip(*world.gather_objects((mine, all(are_grouped))), strict=True)
    names = asdict(model.kernels)
    if not all(grouping):
        names["experts"] = "sequential"
    in_use = {part: names[part] for part in mine if any(each[part] for each in parts)}
    if recipe.kernels == "compiled" and "compiled" not in in_use.values():
        raise RecipeError(
            "kernels: this model has none of the parts that can be compiled one by one. "
            "Remove it. To compile a module of your own, set compile=true."
        )
    return in_use
