"""What a precision asks of a recipe."""

from collections.abc import Iterator

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.shapes import parameter_shapes


def precision_problems(precision: Precision, recipe: Recipe) -> Iterator[str]:
    """Why no machine could train `recipe` in this way."""
    depth = recipe.model.num_layers
    for kind, layers in ("fp8", precision.fp8_layers), ("fp4", precision.fp4_layers):
        if beyond := sorted(layer for layer in layers or () if layer > depth):
            yield f"{kind}_layers has {beyond}, but the model's layers are 1 to {depth}."
    if not precision.master_weights and precision.dtype != "fp32":
        yield (
            "master_weights cannot be false: Megatron-Core's optimizer updates 16-bit and "
            "quantised weights only through master weights. Remove it."
        )
    if precision.dtype == "fp16" and recipe.parallel.ep > 1:
        yield "fp16 is not supported with parallel.ep. Use bf16."
    if precision.uses_transformer_engine:
        yield from _transformer_engine_problems(precision, recipe)


def _transformer_engine_problems(precision: Precision, recipe: Recipe) -> Iterator[str]:
    if recipe.device == "cpu":
        yield (
            "Transformer Engine needs a GPU, and device is cpu. "
            "To study fp8 or fp4 without one, set backend: emulated."
        )
    if precision.fp4 and precision.dtype != "bf16":
        yield (
            f"Transformer Engine's NVFP4 starts from bf16, not {precision.dtype}. Set dtype: bf16."
        )
    is_delayed = precision.fp8 and precision.fp8_recipe == "delayed"
    if is_delayed and "layernorm" in (recipe.model.recompute_modules or ()):
        yield (
            "Transformer Engine's delayed scaling cannot recompute the norms. Set fp8_recipe: "
            "current, or take layernorm out of model.recompute_modules."
        )
    if precision.quantized_params and recipe.parallel.shard != "optimizer":
        yield "quantized_params needs parallel.shard: optimizer. Change one of the two."
    if not isinstance(recipe.model, CustomModelConfig):
        yield from list(_odd_sizes(precision, recipe))[:1]


def _odd_sizes(precision: Precision, recipe: Recipe) -> Iterator[str]:
    tokens = recipe.train.micro_batch_size * recipe.model.seq_length // recipe.parallel.cp
    for name, shape in parameter_shapes(recipe.model, 1).items():
        if scheme := precision.scheme_of(module := name.removesuffix(".weight")):
            multiple, sizes = 32 if scheme == "mx" else 16, [*shape, tokens]
            sizes[module.endswith(("proj", "fc2"))] //= recipe.parallel.tp
            if any(size % multiple for size in sizes):
                yield (
                    f"Transformer Engine needs multiples of {multiple}, but a rank's {module} "
                    f"is {sizes[0]} x {sizes[1]}, for {tokens} tokens at a time. Change the "
                    "model's sizes, parallel.tp or train.micro_batch_size."
                )
