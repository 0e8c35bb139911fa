"""Input past a limit is refused with its key, under a cap on memory. Real sizes are accepted."""

import functools
import json
import resource

import psutil
import pytest
from support import command

from megatron_bridge import Interval, Recipe, RecipeError, Steps, hooks, limits
from megatron_bridge.cli.plan_report import PlanReport
from megatron_bridge.config.descriptions import describe_options
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.planning.plan import check_apart_from_data, load_recipe, make_plan
from megatron_bridge.planning.preview import preview
from megatron_bridge.planning.size_checks import ram_problem
from megatron_bridge.storage.json_files import read_json

HUGE = ["1e30", "1e400", "9e99B", "9" * 5000, "0x" + "f" * 5000]


@pytest.fixture(autouse=True)
def _memory_cap():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def refusal(file, *overrides):
    with pytest.raises(RecipeError) as caught:
        make_plan(load_recipe(file, overrides, 1), (), 1)
    return str(caught.value)


def ladder(first, rung, count=10):
    """Lines that each refer to the line before."""
    return "\n".join([f"a0: {first}", *(f"a{n}: {rung(n - 1)}" for n in range(1, count))])


def nine(text, separator=", "):
    return separator.join([text] * 9)


ALIAS_BOMB = ladder("&a0 [x]", lambda n: f"&a{n + 1} [{nine(f'*a{n}')}]")


@pytest.mark.parametrize(
    ("overrides", "key", "limit"),
    [
        ("model.num_layers=1e9", "model.num_layers", limits.LAYERS),
        ("model.hidden_size=1e8", "model.hidden_size", limits.WIDTH),
        ("model.kv_channels=1e8", "model.kv_channels", limits.WIDTH),
        ("model.ffn_hidden_size=1e8", "model.ffn_hidden_size", limits.FFN_WIDTH),
        ("model.num_attention_heads=1M", "model.num_attention_heads", limits.HEADS),
        ("model.vocab_size=1B", "model.vocab_size", limits.VOCABULARY),
        ("model.seq_length=1e9", "model.seq_length", limits.SEQUENCE),
        ("model.family=own.py:build model.num_layers=1e9", "model.num_layers", limits.LAYERS),
        ("model.moe.num_experts=1e9", "model.moe.num_experts", limits.EXPERTS),
        ("model.moe.num_experts=10k model.num_layers=100", "moe.num_experts", limits.ALL_EXPERTS),
        ("model.hidden_size=1M model.num_layers=1000", "model", limits.PARAMETERS),
        ("model.family=gpt model.max_position_embeddings=1e15", "model", limits.PARAMETERS),
        ("hooks.lora.rank=1e9", "hooks.lora.rank", limits.LORA_RANK),
        ("train.train_iters=1e30", "train.train_iters", limits.STEPS),
        ("train.train_iters=1T train.global_batch_size=1M", "train.train_iters", limits.SAMPLES),
        ("train.train_iters=null train.train_tokens=1e18", "train.train_tokens", limits.SAMPLES),
        ("train.train_iters=null train.train_epochs=1e300", "train.train_epochs", limits.EPOCHS),
        ("train.global_batch_size={0:\t8,64:\t1B}", "train.global_batch_size", limits.BATCH),
        ("train.micro_batch_size=1B", "train.micro_batch_size", limits.BATCH),
        ("data.fixed_shares=1B", "data.fixed_shares", limits.BATCH),
        ("data.workers=1M", "data.workers", limits.PROCESSES),
        ("parallel.tp=1B", "parallel.tp", limits.RANKS),
        ("parallel.tp=10k parallel.ep=10k", "ep", limits.RANKS),
        ("parallel.pp=2 parallel.vpp=1B", "vpp", limits.CHUNKS),
        ("parallel.distributed_timeout_minutes=1e30", "timeout_minutes", limits.TIMEOUT),
        ("hooks.watchdog.step=1e30", "hooks.watchdog.step", limits.SECONDS),
        ("hooks.checkpoint.every=1e9h", "hooks.checkpoint.every", limits.SECONDS),
        ("hooks.profiler.steps=1-1e30", "hooks.profiler.steps", limits.COUNT),
        ("seed=1e400", "seed", limits.SEED),
        ("data.temperature=1e-300", "temperature", limits.SHARPENING),
        (
            "hooks.mixed_precision={backend:\temulated,fp8:\thybrid,fp8_amax_history_len:\t1B}",
            "fp8_amax_history_len",
            limits.AMAX_HISTORY,
        ),
        ("a." * 2000 + "a=1", "a.a.a.a", limits.DEPTH),
        ("seed=" + "[" * 400 + "]" * 400, "line 1", limits.DEPTH),
    ],
    ids=lambda each: f"{each!s:.40}",
)
def test_a_setting_past_its_limit(workspace, overrides, key, limit):
    assert limit.problem(key) in refusal(workspace.file, *overrides.split(" "))


def test_every_count_of_a_section_or_a_built_in_hook_refuses_huge_numerals(workspace):
    recipe = Recipe.load(workspace.file, ["model.moe.num_experts=2"])
    kinds = {name: type(section) for name, section in recipe if hasattr(section, "model_dump")}
    kinds |= {f"hooks.{name}": kind for name, kind in hooks.BUILT_IN.items()}
    keys = [
        f"{prefix}.{option.name}"
        for prefix, kind in (kinds | {"model.moe": type(recipe.model.moe)}).items()
        for option in describe_options(kind)
        if option.type.removesuffix(" or null") in ("integer", "interval", "time", "steps")
        and option.name != "fp8_margin"  # it has a range of its own
    ]
    assert len(keys) > 60
    for numeral in HUGE[:3]:
        in_hooks = [key for key in keys if key.startswith("hooks.")]
        for group in (in_hooks, [key for key in keys if key not in in_hooks]):
            message = refusal(workspace.file, *(f"{key}={numeral}" for key in group))
            assert [key for key in group if f"{key}: expected at most" not in message] == []
    for numeral in HUGE[3:]:
        assert limits.DIGITS.problem() in refusal(workspace.file, f"hooks.own.size={numeral}")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a: " + "[" * 400 + "]" * 400, limits.DEPTH),
        ("a: " + "{a: " * 100_000, limits.DEPTH),
        ("a: &a [*a]", limits.DEPTH),
        (ALIAS_BOMB, limits.VALUES),
        (ladder("&a0 {x: 1}", lambda n: f"&a{n + 1} {{<<: [{nine(f'*a{n}')}]}}"), limits.VALUES),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", limits.TEXT),
        (ladder("x", lambda n: nine(f"${{a{n}}}", "")), limits.TEXT),
        (ladder("x", lambda n: nine(f"${{oc.select:a{n}}}", "")), limits.TEXT),
        (ladder("[x]", lambda n: f"[{nine(repr(f'${{a{n}}}'))}]"), limits.VALUES),
        (
            ladder("[x]", lambda n: repr(f"${{oc.create:[{nine(f'${{a{n}}}')}]}}")),
            limits.EXPRESSION_VALUES,
        ),
        (ladder("x", lambda n: f"${{a{n}}}", 2000), limits.REFERENCES),
        (ladder("x", lambda n: f"${{oc.select:a{n + 2}}}", 100), limits.REFERENCES),
        ("seed: " + "${" * 10_000 + "a" + "}" * 10_000, limits.EXPRESSION),
        (ladder("x", lambda n: "${ a0 }" + "x" * 1900, 60), limits.EXPRESSIONS),
        ("hooks: {" + "".join(f"h{n}: , " for n in range(1001)) + "}", limits.ENTRIES),
        ("loss: {terms: {" + "".join(f"t{n}: , " for n in range(1001)) + "}}", limits.ENTRIES),
    ],
    ids=lambda each: f"{each!s:.20}",
)
def test_a_file_past_a_limit(workspace, text, limit):
    assert limit.problem() in refusal(workspace.write("child.yaml", f"base: recipe.yaml\n{text}"))


def test_a_large_file_and_a_long_chain_of_bases(workspace):
    large = workspace.write("large.yaml", "#" * (limits.FILE.most + 1))
    assert refusal(large) == limits.FILE.problem(str(large))
    large.unlink()
    for n in range(40):
        workspace.write(f"{n}.yaml", f"base: {n + 1}.yaml\nseed: 1")
    assert refusal(workspace.folder / "0.yaml") == limits.BASES.problem("base")


def test_values_from_python(workspace):
    values = Recipe.load(workspace.file).to_dict()
    circle = []
    circle.append(circle)
    schedule = dict.fromkeys(range(2001), 8)
    weighted = [{"path": "a", "weight": {0: 1, n + 1: 2}} for n in range(1001)]
    for changes, limit in [
        ({"hooks": {"own": {"a": circle}}}, limits.DEPTH),
        ({"hooks": functools.reduce(lambda x, _: [x] * 999, range(9), 0)}, limits.VALUES),
        ({"seed": 10**5000}, limits.DIGITS),
        ({"data": {"train": ["a"] * 100_001}}, limits.SOURCES),
        ({"data": {"train": weighted}}, limits.WEIGHTS),
        ({"data": {"train": {"path": "a", "weight": schedule}}}, limits.SCHEDULE),
        ({"train": values["train"] | {"global_batch_size": schedule}}, limits.SCHEDULE),
        ({"optimizer": {"groups": [{"match": "a"}] * 10_001}}, limits.GROUPS),
    ]:
        with pytest.raises(RecipeError, match=limit.problem()):
            Recipe.from_dict(values | changes)
    with pytest.raises(RecipeError, match=limits.DEPTH.problem()):
        Recipe.load(workspace.file, {"hooks.own.a": circle})
    for parse in (Interval, Interval.parse, Steps.parse):
        with pytest.raises(ValueError, match=limits.COUNT.problem()):
            parse(10**30)


def test_a_pretrained_models_config(workspace):
    config = workspace.write("model/config.json", "[" * 100_000)
    overrides = "model=null", f"model={{pretrained: {config.parent}, load_weights: false}}"
    assert str(limits.JSON_DEPTH) in refusal(workspace.file, *overrides)
    config.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 10**9}))
    assert limits.LAYERS.problem("model.num_layers") in refusal(workspace.file, *overrides)
    with config.open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match=str(limits.JSON_FILE)):
        read_json(config)
    config.unlink()


def test_a_flood_of_problems_is_cut_short(workspace):
    flood = workspace.write("flood.yaml", "base: recipe.yaml\n" + ladder(1, str, 1000))
    assert refusal(flood).endswith("900 more problems are not shown.")


def test_the_commands_refuse_a_stored_bomb_and_a_huge_flag(workspace):
    run = workspace.write("stored/recipe.yaml", ALIAS_BOMB).parent
    workspace.write("stored/metrics.jsonl", '{"step": 1, "loss": 1.0}\n')

    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (2**30, 2**30))
    for arguments, status, message in [
        (["report", run], 0, limits.VALUES.problem()),
        (["data", run], 2, limits.VALUES.problem()),
        (["train", "tiny", "--nproc", 10**9], 2, limits.PROCESSES.problem("--nproc")),
    ]:
        done = command(*arguments, cwd=workspace.folder, preexec_fn=cap)
        assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
        assert message in done.stderr


DEEPSEEK_V3 = {
    "model": {"num_layers": 61, "hidden_size": 7168, "num_attention_heads": 128},
    "model.moe": {"num_experts": 256, "router_topk": 8, "ffn_hidden_size": 2048},
    "model.moe.shared_expert_intermediate_size": 2048,
}
LLAMA_405B = {
    "model": {"num_layers": 126, "hidden_size": 16384, "ffn_hidden_size": 53248},
    "model.num_attention_heads": 128,
    "model.num_query_groups": 8,
}


@pytest.mark.parametrize("model", [DEEPSEEK_V3, LLAMA_405B, {"model.num_layers": 10_000}])
def test_the_largest_real_runs_are_planned(workspace, model):
    sizes = {"model.seq_length": "10M", "model.vocab_size": 262_144}
    duration = {"train.train_iters": None, "train.train_tokens": 1e14}
    recipe = workspace.recipe(model, sizes, duration)
    shapes = parameter_shapes(recipe.model, 262_144).values()
    matrices = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    assert recipe.model.matrix_parameters == pytest.approx(matrices, rel=1e-3)
    assert "100,000,000,000,000 tokens" in str(PlanReport(preview(recipe, 1, read_data=False)))


def test_a_model_that_plainly_exceeds_the_ram_is_found(workspace):
    def problem(*overrides):
        recipe = workspace.recipe(*overrides)
        return ram_problem(recipe, check_apart_from_data(recipe, 1), 257, 1)

    assert problem() is None
    for overrides in ([LLAMA_405B], [LLAMA_405B, {"hooks.lora": {}}], [{"model.seq_length": 1e8}]):
        assert problem(*overrides).startswith("model: a rank needs about")
