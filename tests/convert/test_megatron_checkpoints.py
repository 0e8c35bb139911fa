"""Weights to and from Megatron's own `dist_checkpointing`, on real ranks."""

import functools
import json
import pickle
import shutil
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    Weights,
    command,
    on_ranks,
    read_tensors,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook, Recipe, Trainer, export_checkpoint
from megatron_bridge.convert.megatron import writing
from megatron_bridge.convert.megatron.writing import write_megatron_checkpoint
from megatron_bridge.core.shapes import EMBEDDING, parameter_shapes
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.engine.distributed.shards import describe
from megatron_bridge.errors import InputError
from megatron_bridge.placement import Placement

pytestmark = [pytest.mark.engine, pytest.mark.slow]

MODELS = {
    "llama": {"model.tie_embeddings": False},
    "gpt": {"model.family": "gpt", "model.num_query_groups": 4},
}
TP2_PP2 = {"parallel.tp": 2, "parallel.pp": 2}
STANDS_STILL = {"optimizer.lr": 0, "train.train_iters": 1}
VOCABULARY, PADDED = 257, 768  # the second tensor-parallel rank holds nothing but padding


def loaders(tensors):
    return {name: functools.partial(tensors.get, name) for name in tensors}


def stock_model(recipe, world):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    settings, ranks, family = recipe.model, world.ranks, recipe.model.traits
    config = TransformerConfig(
        num_layers=settings.num_layers,
        hidden_size=settings.hidden_size,
        ffn_hidden_size=settings.ffn_size,
        num_attention_heads=settings.num_attention_heads,
        num_query_groups=settings.query_groups,
        normalization=family.normalization,
        activation_func=F.silu
        if settings.is_gated
        else functools.partial(F.gelu, approximate="tanh"),
        gated_linear_unit=family.gated_linear_unit,
        add_bias_linear=settings.has_mlp_bias,
        tensor_model_parallel_size=ranks.tp_size,
        pipeline_model_parallel_size=ranks.pp_size,
        pipeline_dtype=torch.float32,
    )
    with world.constructing():
        return GPTModel(
            config,
            get_gpt_layer_local_spec(normalization=family.normalization),
            PADDED,
            settings.seq_length,
            pre_process=ranks.pp_rank == 0,
            post_process=ranks.pp_rank == ranks.pp_size - 1,
            share_embeddings_and_output_weights=settings.tie_embeddings,
            position_embedding_type=family.position_embedding_type,
            pg_collection=world.groups,
        )


def check_slices(model, whole, ranks):
    """Each of a stock model's parameters is the slice that ours would be, and padding is zero."""
    for local, parameter in model.named_parameters():
        name = local
        if local.startswith("decoder.layers."):
            _, _, index, rest = local.split(".", 3)
            name = f"decoder.layers.{model.decoder.layers[int(index)].layer_number - 1}.{rest}"
        name = EMBEDDING if name == "output_layer.weight" and name not in whole else name
        rows = VOCABULARY if len(whole[name]) == VOCABULARY else None
        expected = torch.zeros_like(parameter)
        for offset, view in describe(name, parameter, ranks, rows).views(expected):
            box = tuple(slice(at, at + n) for at, n in zip(offset, view.shape, strict=True))
            view.copy_(whole[name][box])
        assert torch.equal(parameter, expected), name


def load_and_save(cases, placement):
    """Megatron loads each export, and saves what it got."""
    from megatron.core import dist_checkpointing

    warnings.simplefilter("ignore")
    with connect(cases[0][0], placement) as world:
        for recipe, whole, exported, saved, prefix in cases:
            model = stock_model(recipe, world)
            wanted = model.sharded_state_dict()
            model.load_state_dict(
                dist_checkpointing.load(wanted, str(exported), strict="raise_unexpected")
            )
            check_slices(model, whole, world.ranks)
            if saved:
                state = {"model": model.sharded_state_dict(prefix), "iteration": 7}
                moments = model.sharded_state_dict("optimizer.state.exp_avg.")
                dist_checkpointing.save(state | {"optimizer": moments}, str(saved))


@pytest.fixture(scope="module")
def trained(shared_workspace):
    """For each family: its weights, and their export."""
    found = {}
    for family, settings in MODELS.items():
        (outcome,) = shared_workspace.fit(settings, {"train.train_iters": 2})
        whole = read_tensors(outcome.checkpoint(), "weights/")
        out = shared_workspace.folder / f"exported-{family}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writing, "_LARGEST_CHUNK", 5000)  # several chunks a matrix
            write_megatron_checkpoint(loaders(whole), shared_workspace.recipe(settings).model, out)
        found[family] = whole, out
    return found


@pytest.fixture(scope="module")
def saved(shared_workspace, trained):
    """Saved on four ranks: a Llama as Megatron-LM lays it out, and a GPT with a prefix."""
    folders = {family: shared_workspace.folder / f"saved-{family}" for family in MODELS}
    places = {"llama": (folders["llama"] / "iter_0000007", ""), "gpt": (folders["gpt"], "model.")}
    for path, _ in places.values():
        path.mkdir(parents=True)
    (folders["llama"] / "latest_checkpointed_iteration.txt").write_text("7\n")
    cases = [
        (shared_workspace.recipe(settings, TP2_PP2), *trained[family], *places[family])
        for family, settings in MODELS.items()
    ]
    on_ranks(functools.partial(load_and_save, cases), 4)
    return folders


def test_megatron_loads_an_export_on_one_rank(workspace, trained):
    cases = [(workspace.recipe(MODELS[each]), *trained[each], None, "") for each in MODELS]
    with warnings.catch_warnings():
        load_and_save(cases, Placement())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", (4, {"parallel.tp": 2})),
        ("gpt", (2, {"parallel.pp": 2, "parallel.vpp": 2})),
    ],
)
def test_a_bf16_run_starts_from_exactly_what_megatron_saved(
    workspace, trained, saved, family, layout
):
    start = {"init_from": f"megatron:{saved[family]}", "hooks.mixed_precision.dtype": "bf16"}
    outcomes = workspace.fit(MODELS[family], start, STANDS_STILL, layout=layout, hooks=[Weights()])
    whole, _ = trained[family]
    assert same_weights(read_tensors(outcomes[0].checkpoint(), "weights/"), whole)
    assert same_weights(
        weights_at(0, outcomes), {k: v.bfloat16().float() for k, v in whole.items()}
    )


class Wraps(Hook):
    def on_model_built(self, event):
        event.patch("decoder.final_layernorm", torch.nn.Sequential)


def test_a_run_may_patch_the_model_and_resumes_without_its_source(workspace, trained, saved):
    source = shutil.copytree(saved["gpt"], workspace.folder / "source")
    file = workspace.write("branch.yaml", "base: recipe.yaml\ninit_from: megatron:source")
    recipe = Recipe.load(file, MODELS["gpt"] | STANDS_STILL)
    assert Recipe.from_dict(recipe.to_dict()) == recipe
    assert recipe.to_dict()["init_from"] == f"megatron:{source}"
    result = Trainer(recipe, [Wraps()]).fit()
    stored = read_tensors(result.directory / "checkpoints/step_00000001", "weights/")
    unwrapped = {name.replace("layernorm.0.", "layernorm."): each for name, each in stored.items()}
    assert same_weights(unwrapped, trained["gpt"][0])
    with pytest.raises(InputError, match=r"no place for decoder\.final_layernorm\.0"):
        export_checkpoint(result.directory, workspace.folder / "out", format="megatron")
    shutil.rmtree(source)
    longer = Recipe.load(result.directory / "recipe.yaml", {"train.train_iters": 2})
    assert Trainer(longer, [Wraps()]).fit().step == 2


class Adapted(Hook):
    def on_model_built(self, event):
        def adapt(module):
            module.gain = torch.nn.Parameter(torch.ones(3))
            return module

        event.patch("decoder.layers.1.mlp", adapt)


def test_a_parameter_of_one_layer_comes_back_through_its_patch(workspace, trained):
    whole = trained["llama"][0] | {"decoder.layers.1.mlp.gain": torch.tensor([1.0, 2.0, 3.0])}
    out = workspace.folder / "out"
    write_megatron_checkpoint(loaders(whole), workspace.recipe(MODELS["llama"]).model, out)
    start = MODELS["llama"] | STANDS_STILL | {"init_from": f"megatron:{out}"}
    outcomes = workspace.fit(start, hooks=[Adapted(), Weights()])
    assert same_weights(weights_at(0, outcomes), whole)


def test_a_source_that_does_not_fit_is_refused_before_anything_is_written(workspace, saved):
    def spoilt(name, file, content):
        copy = shutil.copytree(saved["gpt"], workspace.folder / name)
        for path in copy.glob(file):
            path.unlink() if content is None else path.write_bytes(content)
        return {"init_from": f"megatron:{copy}"}

    gpt = MODELS["gpt"] | {"init_from": f"megatron:{saved['gpt']}"}
    llama = MODELS["llama"] | {"init_from": f"megatron:{saved['llama']}"}
    zarr = json.dumps({"sharded_backend": "zarr"}).encode()
    for settings, message in [
        ({"init_from": saved["gpt"]}, "hold pickles.*init_from=megatron:/"),
        ({"init_from": saved["llama"]}, "hold pickles"),
        ({"init_from": "megatron:nowhere"}, "init_from: .*nowhere does not exist"),
        (gpt | {"model.tie_embeddings": False}, r"output_layer.weight is missing \(set model.tie"),
        (llama | {"model.tie_embeddings": True}, "no place. Set model.tie_embeddings=false"),
        (llama | {"model.num_layers": 2}, r"holds decoder.layers.2.\S+, for which this model"),
        (llama | {"model.num_layers": 6}, r"(?s)layers.4.\S+ is missing.*and 4 more"),
        (llama | {"model.ffn_hidden_size": 64}, r"\(96, 32\), and this model's \(128, 32\)"),
        (llama | {"model.vocab_size": 1000}, r"\(768, 32\), and this model's \(1000, 32\)"),
        (gpt | spoilt("a", "__1_*.distcp", None), "is damaged: __1_..distcp is missing"),
        (gpt | spoilt("b", "__0_*.distcp", b"short"), "is damaged: __0_..distcp is cut short"),
        (gpt | spoilt("c", ".metadata", b"text"), "its metadata is not readable"),
        (gpt | spoilt("d", "metadata.json", None), "not a complete distributed checkpoint"),
        (gpt | spoilt("e", "metadata.json", zarr), "has the format zarr"),
    ]:
        recipe = workspace.recipe(settings)
        with pytest.raises(InputError, match=message):
            Trainer(recipe).fit()
        assert not recipe.run_dir.exists()


def test_what_the_metadata_names_is_not_called(workspace, trained):
    source = shutil.copytree(trained["gpt"][1], workspace.folder / "source")
    marker = workspace.folder / "called"

    class Touches:
        def __reduce__(self):
            return open, (str(marker), "w")

    (source / ".metadata").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(InputError, match="its metadata is not readable"):
        workspace.fit(MODELS["gpt"], {"init_from": f"megatron:{source}"})
    assert not marker.exists()


def test_layers_of_different_shapes_are_not_stacked(workspace):
    model, out = workspace.recipe().model, workspace.folder / "out"
    whole = {name: torch.zeros(shape) for name, shape in parameter_shapes(model, 9).items()}
    whole["decoder.layers.3.mlp.linear_fc2.weight"] = torch.zeros(2, 2)
    with pytest.raises(InputError, match="their shapes differ"):
        write_megatron_checkpoint(loaders(whole), model, out)


def test_check_compares_the_shapes_without_building_the_model(workspace, trained):
    start = f"init_from=megatron:{trained['llama'][1]}", "model.tie_embeddings=false"
    assert "from the weights of megatron:" in command("check", workspace.file, *start).stdout
    refused = command("check", workspace.file, *start, "model.num_layers=5")
    assert refused.returncode == 2
    assert "decoder.layers.4.input_layernorm.weight is missing" in refused.stderr
