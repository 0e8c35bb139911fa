"""The commands that come before a run: init, check and schema."""

import json
import math
import re

import jsonschema
import pytest
import torch
import yaml
from support import Probe, command, prose
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from megatron_bridge import Recipe, Trainer
from megatron_bridge.cli import app
from megatron_bridge.config.loading import bundled_recipes
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.data.sources import availability
from megatron_bridge.hooks import BUILT_IN
from megatron_bridge.planning.memory import MemoryEstimate
from megatron_bridge.testing import Interrupt


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def plan(workspace, *arguments):
    """The printed sections, by title."""
    sections = re.findall(
        r"^(\S.{9})(.*(?:\n .*)*)", run("check", workspace.file, *arguments), re.M
    )
    return {title.strip(): " ".join(text.split()) for title, text in sections}


def test_the_pretraining_recipe_runs_as_it_is_and_is_never_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("init")
    assert "200 steps" in run("check", "recipe.yaml")
    short = ["train.train_iters=1", "hooks.evaluation.samples=4", "hooks.console=false"]
    assert Trainer(Recipe.load("recipe.yaml", short)).fit().directory == tmp_path / "runs/recipe"
    before = (tmp_path / "recipe.yaml").read_text()
    assert "recipe.yaml exists" in run("init", "--finetune", status=2)
    assert (tmp_path / "recipe.yaml").read_text() == before


@pytest.mark.parametrize(
    ("arguments", "file", "model"),
    [
        (["--finetune"], "recipe.yaml", "HuggingFaceTB/SmolLM2-135M"),
        (["--finetune", "a/b.yaml"], "a/b.yaml", "HuggingFaceTB/SmolLM2-135M"),
        (["--finetune", "distilgpt2"], "recipe.yaml", "distilgpt2"),
        (["a/b.yaml", "--finetune", "my: model"], "a/b.yaml", "{}/my: model"),
    ],
)
def test_the_fine_tuning_recipe_names_its_model(tmp_path, monkeypatch, arguments, file, model):
    monkeypatch.chdir(tmp_path)
    run("init", *arguments)
    written = yaml.safe_load((tmp_path / file).read_text())
    assert written["model"]["pretrained"] == model.format(tmp_path)
    assert written["data"]["train"] == "???"


@pytest.mark.slow
def test_the_plan_is_what_the_run_then_does(workspace):
    workspace.text_of(40, "a.txt")
    workspace.text_of(80, "b.txt")
    settings = [
        f"data.train=[{{path: {workspace.folder}/a.txt, weight: 3}}, "
        f"{{path: {workspace.folder}/b.txt, weight: 1}}]",
        "train={train_iters: null, train_epochs: 0.5, global_batch_size: {0: 8, 16: 16}}",
        "scheduler={lr_decay_style: wsd, lr_warmup_samples: 8, lr_wsd_decay_samples: 20}",
    ]
    told = plan(workspace, *settings, "--world-size", 4)
    assert not (workspace.folder / "run").exists()
    assert told["layout"] == "4 ranks: dp 4 x tp 1 x pp 1"
    assert told["duration"] == "5 steps, 64 samples, 1,024 tokens, 0.53 epochs"
    assert "from sample 16: 16 samples (256 tokens) a step, in 2 microbatches" in told["batch"]
    assert told["rate"] == (
        "0 to 0.003 by sample 8, then constant until sample 40, then linear to 0 by sample 60"
    )
    assert "train a: 40 samples, 75.0% of the run, 1.20 epochs" in told["data"]
    assert told["folder"].endswith("would be a new run")

    recipe = Recipe.load(workspace.file, settings)
    Trainer(recipe, [Interrupt(at=2)]).fit()
    resuming = plan(workspace, *settings, "optimizer.lr=1e-3")["folder"]
    assert "would resume from step 2 optimizer.lr: 0.003 -> 0.001" in resuming
    assert "seed: 1234 -> 1" in run("check", workspace.file, *settings, "seed=1", status=2)
    progress = Trainer(recipe).fit().progress
    assert (progress.step, progress.samples, progress.tokens) == (5, 64, 1024)
    assert plan(workspace, *settings)["folder"].endswith("has finished, at step 5")


def test_check_reports_what_train_would_refuse(workspace):
    wrong = "parallel.pp=3", "hooks.emma={}", "data.train=absent.txt"
    message = run("check", workspace.file, *wrong, "--world-size", 4, status=2)
    for expected in ("a multiple of 3 ranks", "do not divide into 3 stages", "Did you mean ema?"):
        assert expected in message
    assert plan(workspace, "parallel.pp=2", "parallel.tp=2")["layout"].startswith("4 ranks")


def test_data_that_is_absent_or_large_is_left_out_unless_asked_for(workspace, monkeypatch):
    absent = "data.train=[{path: absent.txt, weight: 1}, {path: 'hf:org/name', weight: 4}]"
    told = plan(workspace, absent)
    assert told["duration"] == "4 steps, 32 samples, 512 tokens"
    assert "train name: not read, 81.2% of the run" in told["data"]  # 26 of 32 samples
    assert re.search("there is no file .*absent.txt.*may have to be downloaded", told["left out"])
    assert "there is no file" in run("check", workspace.file, absent, "--data", status=2)
    epochs = plan(workspace, "train={train_iters: null, train_epochs: 2}", "--no-data")
    assert epochs["duration"] == "2 epochs, whose steps are unknown without the data"
    no_tokenizer = plan(workspace, f"data.tokenizer={workspace.folder}/absent")
    assert "apart from its vocabulary" in no_tokenizer["model"]

    cache = workspace.folder / "cache"
    assert "is not prepared" in plan(workspace, "data.cache_dir=${run_dir}/tokens")["left out"]
    monkeypatch.setattr(availability, "SMALL_BYTES", 1000)
    assert "is not prepared" in plan(workspace, f"data.cache_dir={cache}")["left out"]
    assert not cache.exists()
    assert not (workspace.folder / "run").exists()
    read = plan(workspace, f"data.cache_dir={cache}", "--data")
    assert "left out" not in read
    assert plan(workspace, f"data.cache_dir={cache}") == read


@pytest.mark.slow
def test_check_plans_a_large_job_without_importing_torch(workspace):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<eos>", *sorted(set(prose(2000).split()))]
    backend = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")
    tokenizer.save_pretrained(workspace.folder / "tokenizer")
    llama_3_70b = (
        "model={num_layers: 80, hidden_size: 8192, ffn_hidden_size: 28672, vocab_size: 128256, "
        "num_attention_heads: 64, num_query_groups: 8, tie_embeddings: false}"
    )
    arguments = [llama_3_70b, "data.tokenizer=./tokenizer", "parallel={tp: 8, pp: 4}"]
    arguments += ["train.global_batch_size=1024", "--world-size", 1024]
    done = command(
        "check", workspace.file, *arguments, cwd=workspace.folder, python=["-X", "importtime"]
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert "70,553,706,496 parameters" in done.stdout
    assert "left out" not in done.stdout
    assert "torch._C" not in done.stderr


class Holdings(Probe):
    def on_train_start(self, event):
        model = event.run.engine.model
        held = sum(shard.parameter.numel() for shard in model.shards)
        self._seen += [model.shapes, event.run.ranks.pp_rank, held]
        self._in_flight = self._most = 0

    def on_forward_start(self, event):
        self._in_flight += 1
        self._most = max(self._most, self._in_flight)

    def on_backward_end(self, event):
        self._in_flight -= 1

    def on_train_end(self, event):
        self._seen.append(self._most)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"model.tie_embeddings": False, "model.ffn_hidden_size": None}, (1, {})),
        ({"model.family": "gpt", "model.vocab_size": 300}, (4, {"parallel": {"tp": 2, "pp": 2}})),
        ({"model.tie_embeddings": False}, (2, {"parallel": {"pp": 2, "vpp": 2}})),
    ],
)
def test_the_counts_are_those_of_the_real_model(workspace, settings, layout):
    recipe = workspace.recipe(settings, layout[1])
    vocab_size = recipe.model.vocab_size or 257
    estimate = MemoryEstimate(recipe, vocab_size, dp=1, is_half=False, averages=0)
    outcomes = workspace.fit(settings, {"train.train_iters": 1}, layout=layout, hooks=[Holdings()])
    for shapes, stage, held, in_flight in (outcome.seen for outcome in outcomes):
        assert shapes == parameter_shapes(recipe.model, vocab_size)
        assert held == estimate.parameters(stage)
        assert in_flight == estimate.chunks_in_flight(stage)


class PeakOfTensors(TorchDispatchMode):
    """torch's profiler would miss what Gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor):
                storage = each.untyped_storage()
                self._live[StorageWeakRef(storage)] = storage.nbytes()
        if sum(self._live.values()) > self.peak:
            self._live = {ref: size for ref, size in self._live.items() if not ref.expired()}
            self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    "settings",
    [
        {"hooks.ema": {}},
        {"model.family": "gpt", "hooks.mixed_precision": {}},
        {"model.recompute_granularity": "full"},
    ],
)
def test_the_memory_estimate_is_near_the_peak_of_a_real_run(workspace, settings):
    sizes = {"hidden_size": 128, "ffn_hidden_size": None, "seq_length": 128, "vocab_size": 2048}
    steps = {"train_iters": 2, "global_batch_size": 4, "micro_batch_size": 4}
    recipe = workspace.recipe({"model": sizes, "train": steps, "hooks.checkpoint": False}, settings)
    with PeakOfTensors() as measured:
        Trainer(recipe).fit()
    is_half, averages = "mixed_precision" in recipe.hooks, "ema" in recipe.hooks
    estimate = MemoryEstimate(recipe, 2048, 1, is_half, averages).of_stage(0)
    assert math.isclose(estimate.total, measured.peak, rel_tol=0.1)


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(run("schema"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def as_an_editor_reads(text):
    return json.loads(json.dumps(yaml.safe_load(text)))


def test_the_schema_accepts_bundled_written_and_stored_recipes(validator, workspace):
    run("init", workspace.folder / "new.yaml")
    for path in (*bundled_recipes().values(), workspace.folder / "new.yaml"):
        validator.validate(as_an_editor_reads(path.read_text()))
    validator.validate(workspace.recipe().to_dict())


@pytest.mark.parametrize(
    "text",
    [
        "{base: tiny, init_from: 'megatron:a', optimizer: null, hooks: {mine: {limit: 3}}}",
        "train: {train_tokens: 1.5B, train_samples: 1e6, global_batch_size: {0: 8, 50k: 16}}",
        "data: {train: [a.txt, {path: b, weight: {0: 1, 1M: 0.5}}], valid: {path: c}}",
        "data: {train: '???', split: '90,10', fixed_shares: 1k}",
        "{model: '${other}', optimizer: {lr: '${x}', betas: ['???', 0.9]}}",
        "scheduler: {lr_decay_style: wsd}",
        "hooks: {console: false, ema: null, checkpoint: {every: 30 min, after: ema}}",
        "hooks: {guard: {type: 'a.py:A', limit: 5}, ema: {type: 'a.py:B', own: 1}}",
        "hooks: {watchdog: true, exit_conditions: '${x}'}",
    ],
)
def test_the_schema_accepts_what_people_write(validator, text):
    validator.validate(as_an_editor_reads(text))


@pytest.mark.parametrize(
    "text",
    [
        "modle: {}",
        "model: {num_layer: 2}",
        "model: {num_layers: many}",
        "data: {train: [{path: a, wieght: 1}]}",
        "train: {global_batch_size: {first: 8}}",
        "optimizer: {groups: [{macth: a}]}",
        "scheduler: {lr_decay_style: cosin}",
        "hooks: {ema: {decy: 0.9}}",
        "hooks: {emma: {decay: 0.9}}",
    ],
)
def test_the_schema_refuses_a_misspelling(validator, text):
    assert not validator.is_valid(as_an_editor_reads(text))


def test_the_schema_describes_each_hook_and_its_options(validator):
    definitions = validator.schema["$defs"]
    for kind in BUILT_IN.values():
        assert definitions[kind.__name__]["properties"].keys() == kind.model_fields.keys()
    on_host = definitions["EMA"]["properties"]["on_host"]
    assert on_host["description"].startswith("Keep the EMA in host memory")
    assert "fixed scale" in definitions["MixedPrecision"]["properties"]["loss_scale"]["description"]


def test_check_does_not_take_numeric_checks_for_a_removed_hook(workspace):
    checks = {"numeric_checks.params_norm": True, "run_dir": workspace.folder / "run"}
    Trainer(workspace.recipe(checks)).fit()
    same = ["numeric_checks.params_norm=true", "train.train_iters=5"]
    told = CliRunner().invoke(app, ["check", str(workspace.file), *same]).stdout
    assert [line.strip() for line in told.partition("from step 4\n")[2].splitlines()] == [
        "train.train_iters: 4 -> 5"
    ]
