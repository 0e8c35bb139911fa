"""Plans that are refused, and what Megatron-Core is told of the others."""

import re
from importlib.util import find_spec

import pytest
import torch
from megatron.core import fp4_utils, fp8_utils
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.enums import Fp4Recipe, Fp8Recipe
from megatron.core.extensions.transformer_engine import TEQuantizationParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from support import command

from megatron_bridge import Hook, InputError
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.kernels.choice import ConfigWithKernels
from megatron_bridge.engine.low_precision import settings, transformer_engine
from megatron_bridge.engine.model.layers.core_attention import FusedAttention
from megatron_bridge.engine.model.layers.norms import Norm
from megatron_bridge.engine.optim.optimizer import _optimizer_config
from megatron_bridge.models.layer_spec import LayerSpecs
from megatron_bridge.models.megatron_config import transformer_config
from megatron_bridge.planning.hook_setup import build_hooks

FP8, FP4 = {"fp8": "hybrid"}, {"fp4": "nvfp4"}
TORCH = FP8 | {"backend": "torch"}
FC1 = [f"decoder.layers.{layer}.mlp.linear_fc1" for layer in range(4)]


@pytest.mark.parametrize(
    ("options", "schemes"),
    [
        ({}, [None] * 4),
        (FP8, ["delayed"] * 4),
        (TORCH, ["current"] * 4),
        (FP4 | {"fp4_layers": [1, 4]}, ["nvfp4", None, None, "nvfp4"]),
        (FP8 | FP4 | {"fp4_layers": [2], "fp8_recipe": "mx"}, ["mx", "nvfp4", "mx", "mx"]),
        (FP8 | FP4 | {"fp8_layers": [1]}, ["delayed", "nvfp4", "nvfp4", "nvfp4"]),
        (FP8 | FP4 | {"fp8_layers": [1], "fp4_layers": [3]}, ["delayed", None, "nvfp4", None]),
    ],
)
def test_layers_count_from_one_and_a_format_without_a_list_takes_the_rest(options, schemes):
    precision = Precision(**options)
    assert [precision.scheme_of(name) for name in FC1] == schemes
    assert precision.scheme_of("decoder.layers.0.mlp.experts.3.linear_fc2") == schemes[0]
    assert precision.scheme_of("decoder.layers.0.mlp.router") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FP8 | FP4 | {"fp8_layers": [1, 2], "fp4_layers": [2]}, "fp8_layers has [2] too"),
        (FP8 | {"fp8_layers": [0, 1]}, "fp8_layers: there is no layer 0. Count them from 1"),
        (FP4 | {"fp4_layers": [4, 5]}, "fp4_layers has [5], but the model's layers are 1 to 4"),
        (FP8 | {"fp8_layers": []}, "fp8_layers: is empty"),
        (FP8 | {"fp8_layers": [True]}, "fp8_layers.0: expected a valid integer"),
        (FP8 | FP4, "Share them out"),
        ({"fp8_recipe": "mx"}, "mixed_precision.fp8_recipe: has no effect. Set fp8"),
        (FP8 | {"fp4_layers": [1]}, "fp4_layers: has no effect"),
        (FP8 | {"fp8_recipe": "current", "fp8_margin": 1}, "fp8_margin: has no effect"),
        ({"master_weights": False}, "master_weights cannot be false"),
        (FP4 | {"quantized_params": True}, "is for fp8 without fp4"),
        (FP8 | {"quantized_params": True, "fp8_recipe": "mx"}, "gathers MX weights"),
        (FP8 | {"quantized_params": True, "backend": "emulated"}, "nothing to emulate"),
        ({"backend": "torch"}, "backend: torch has no effect without fp8"),
        (TORCH | {"fp8_recipe": "delayed"}, "fp8_recipe: backend: torch has only current scaling"),
        (TORCH | {"fp8_margin": 1}, "fp8_margin: has no effect"),
        (TORCH | FP4 | {"fp4_layers": [1]}, "fp4: backend: torch has only FP8"),
        (TORCH | {"quantized_params": True}, "quantized_params: backend: torch keeps the weights"),
        (FP8, "needs a GPU, and device is cpu"),
        (FP4 | {"dtype": "fp16"}, "starts from bf16"),
        (
            FP8 | {"fp8_recipe": "mx"},
            "multiples of 32, but a rank's decoder.layers.0.mlp.linear_fc2",
        ),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(workspace, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_hooks(workspace.recipe({"hooks.mixed_precision": options}), ())


def test_check_finds_a_layer_that_the_model_lacks(workspace):
    plan = "hooks.mixed_precision={fp8: e4m3, fp8_layers: [9], backend: emulated}"
    result = command("check", workspace.file, plan)
    assert result.returncode == 2
    assert "fp8_layers has [9]" in result.stderr


def test_a_hook_of_ones_own_is_held_to_the_same_rules(workspace):
    class TooDeep(Hook):
        def on_setup(self, event):
            event.set_precision("fp32", fp4="nvfp4", fp4_layers=[7], backend="emulated")

    with pytest.raises(InputError, match="layers are 1 to 4"):
        workspace.fit(hooks=[TooDeep()])


@pytest.mark.skipif(
    torch.cuda.is_available() or bool(find_spec("transformer_engine")), reason="nothing is missing"
)
@pytest.mark.parametrize("options", [FP8, {"backend": "transformer_engine"}])
def test_nothing_falls_back_to_emulation(workspace, options):
    with pytest.raises(InputError, match=r"package is missing .* has no GPU.*backend=emulated"):
        workspace.fit({"device": "auto", "hooks.mixed_precision": options})


def test_delayed_scaling_cannot_recompute_the_norms(workspace):
    recompute = {"recompute_granularity": "selective", "recompute_modules": ["layernorm"]}
    changes = {f"model.{key}": value for key, value in recompute.items()}
    with pytest.raises(InputError, match="take layernorm out of"):
        workspace.fit(changes, {"hooks.mixed_precision": FP8})


def test_an_old_gpu_is_told_what_it_lacks():
    precision = Precision(**FP8, **FP4, fp4_layers=[1])
    found = [
        each for each in settings.missing_requirements(precision, (9, 0)) if "package" not in each
    ]
    assert found == ["nvfp4 scaling needs compute capability 10.0, and the GPU has 9.0"]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("delayed", Fp8Recipe.delayed),
        ("current", Fp8Recipe.tensorwise),
        ("block", Fp8Recipe.blockwise),
        ("mx", Fp8Recipe.mxfp8),
    ],
)
def test_megatron_accepts_each_fp8_recipe(workspace, name, theirs):
    recipe = workspace.recipe({"model.recompute_granularity": "full"})
    precision = Precision(dtype="bf16", **FP8, fp8_recipe=name, quantized_params=name != "mx")
    config = transformer_config(recipe, precision)
    assert (config.fp8, config.fp8_recipe, config.fp4) == ("hybrid", theirs, None)
    assert (config.fp8_amax_history_len, config.fp8_amax_compute_algo) == (1024, "max")
    assert fp8_utils.get_fp8_align_size(config.fp8_recipe) == (32 if name == "mx" else 16)
    optimizer = _optimizer_config(recipe, precision, config.params_dtype, is_sharded=True)
    assert optimizer.fp8_recipe == (theirs if precision.quantized_params else None)
    assert not optimizer.use_precision_aware_optimizer_no_fp8_or_ds_fp8  # it keeps the masters
    assert DistributedDataParallelConfig(use_distributed_optimizer=True, fp8_param_gather=True)


@pytest.mark.engine
def test_megatron_is_given_a_format_only_with_transformer_engine(workspace):
    def config_of(**options):
        return transformer_config(workspace.recipe(), Precision(dtype="bf16", **options))

    fp4, plain = config_of(**FP4), config_of(backend="transformer_engine")
    assert (fp4.fp4, fp4.fp4_recipe, fp4.fp8) == ("e2m1", Fp4Recipe.nvfp4, None)
    assert fp4_utils.get_fp4_align_size(fp4.fp4_recipe) % 16 == 0
    assert (plain.transformer_impl, plain.fp8, plain.fp4) == ("transformer_engine", None, None)
    emulated = config_of(**FP8, backend="emulated")
    assert (emulated.transformer_impl, emulated.fp8) == ("local", None)


@pytest.mark.engine
@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_transformer_engine_keeps_no_quantised_copy_of_sharded_weights(workspace, shard):
    recipe = workspace.recipe({"parallel.shard": shard})
    config = transformer_config(recipe, Precision(dtype="bf16", **FP8))
    assert config.disable_parameter_transpose_cache == (shard == "parameters")


@pytest.mark.engine
def test_megatron_reads_the_overrides_of_a_mixed_plan(workspace):
    precision = Precision(dtype="bf16", **FP8, **FP4, fp8_layers=[1, 4], fp4_layers=[2])
    assert transformer_config(workspace.recipe(), precision).fp8 == "hybrid"
    first, *others, last = (transformer_engine.override_of(name, precision) for name in FC1)
    assert first is last is None
    fp4, plain = (TEQuantizationParams.parse_from_config(each).training_recipe for each in others)
    assert (fp4.fp4_quantization_recipe, fp4.fp8_quantization_recipe) == (Fp4Recipe.nvfp4, None)
    assert (plain.fp4_quantization_recipe, plain.fp8_quantization_recipe) == (None, None)
    assert fp4.override_quantized_autocast
    assert plain.override_quantized_autocast


@pytest.mark.engine
def test_every_linear_layer_and_norm_of_a_spec_can_be_replaced_and_attention_stays(workspace):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
    config = ConfigWithKernels(
        **sizes, transformer_impl="local", num_moe_experts=2, qk_layernorm=True
    )
    recipe = workspace.recipe({"model.moe": {"num_experts": 2, "layer_freq": 2}})
    spec = LayerSpecs(recipe, config, groups=None).block([1, 2])
    kinds = Norm, ColumnParallelLinear, RowParallelLinear
    transformer_engine.replace_classes(spec, dict(zip(kinds, (int, float, complex), strict=True)))
    text = repr(spec)
    assert "ParallelLinear" not in text
    assert repr(Norm) not in text
    assert text.count(repr(float)) == text.count(repr(complex)) == 5  # with the shared experts
    assert text.count(repr(FusedAttention)) == 2
