"""Shrinks a recipe's model, data and hooks, so that a run takes about a second on a CPU."""

import json
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from megatron_bridge import hooks as built_in
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.inheritance import resized
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.model_checks import layer_patterns
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.precision import LowPrecision
from megatron_bridge.data.sources.availability import obstacles
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.tokenizers import load_tokenizer
from megatron_bridge.errors import InputError
from megatron_bridge.planning.optimizer_setup import GivenOptimizer, plan_optimizers
from megatron_bridge.testing.verification.optimizers import optimizer_changes

BATCH_SIZE, MICRO_BATCH_SIZE = 4, 2
_LAYERS, _LENGTH, _LARGER_LENGTH = 4, 64, 512
_DOCUMENTS = 400
_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
_KEPT = ("split", "packing", "pairs", "mlm_probability", "blend", "temperature", "fixed_shares")
_MAX_INTERVAL = 3
_EVALUATION_SAMPLES = 6  # not a multiple of the batch size, so that hooks see padding rows
# These hooks depend on clocks, signals, the terminal or a long context, or write outside the run.
_EXTERNAL_HOOKS = (
    built_in.Console,
    built_in.ExitConditions,
    built_in.Export,
    built_in.FaultInjection,
    built_in.History,
    built_in.MultipleChoice,
    built_in.PipelineTrace,
    built_in.Preemption,
    built_in.Profiler,
    built_in.Signals,
    built_in.Stragglers,
    built_in.Timing,
)


def shrink(
    recipe: Recipe,
    folder: Path,
    steps: int,
    keep: Collection[str],
    *,
    larger: bool = False,
    optimizer: GivenOptimizer = None,
) -> tuple[Recipe, list[str]]:
    """Return the small recipe, and notes on surprising changes. Keys under `keep` do not change.

    `larger` keeps all layers and experts and allows longer rows, for hooks and data that need them.
    """
    changes = {
        "run_dir": str(folder / "run"),
        "device": "cpu",
        "kernels": "auto",
        "compile": False,
        "init_from": None,
        "branch_from": None,
        "remote_dir": None,
        "train": {
            "train_iters": steps,
            "global_batch_size": BATCH_SIZE,
            "micro_batch_size": MICRO_BATCH_SIZE,
        },
        "parallel": {"overlap_grad_reduce": recipe.parallel.overlap_grad_reduce},
    }
    style = recipe.scheduler.lr_decay_style
    tuning: dict[str, Any] = {
        **optimizer_changes(plan_optimizers(recipe, optimizer)),
        "scheduler": {"lr_decay_style": style} if ":" in style else {},
        "data.cache_dir": str(folder / "cache"),
        **_model_changes(recipe, larger),
        **_without_test_split(recipe),
    }
    small = changed(recipe, changes | {k: v for k, v in tuning.items() if not is_kept(k, keep)})
    if is_kept("data", keep) or _reads_python(recipe):
        return small, []
    return _with_available_data(small, folder, keep)


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Set dotted keys. Unlike in an override, a mapping replaces its whole section."""
    values = recipe.to_dict()
    for key, value in changes.items():
        *path, last = key.split(".")
        section = values
        for name in path:
            section = section[name]
        section[last] = value
    return Recipe.from_dict(values)


def is_kept(key: str, keep: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in keep)


def _reads_python(recipe: Recipe) -> bool:
    """Samples from Python code have their own length and fields, so they cannot be replaced."""
    sources = [source for split in recipe.data.sources.values() for source in split]
    return not recipe.model.reads_tokens or any(s.kind in ("code", "given") for s in sources)


def _model_changes(recipe: Recipe, larger: bool) -> dict[str, Any]:
    model = recipe.model
    if isinstance(model, CustomModelConfig):
        return {}
    length = min(model.seq_length, _LARGER_LENGTH if larger else _LENGTH)
    changes: dict[str, Any] = {
        "pretrained": None,
        "pretrained_revision": None,
        "num_layers": model.num_layers if larger else _LAYERS,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "num_query_groups": 2 if model.query_groups < model.num_attention_heads else None,
        "kv_channels": None,
        "seq_length": model.seq_length if _reads_python(recipe) else length,
    }
    changes |= _smaller_parts(model, changes["num_layers"], changes["seq_length"])
    if model.moe is not None and model.moe.router_num_groups and not larger:
        changes |= {"moe.router_num_groups": 2, "moe.router_group_topk": 1}
    if model.moe is not None:
        changes |= {
            "moe.num_experts": model.moe.num_experts if larger else 4,
            "moe.router_topk": min(model.moe.router_topk, 2),
            "moe.ffn_hidden_size": None,
            "moe.shared_expert_intermediate_size": model.moe.shared_expert_intermediate_size and 32,
        }
    return {f"model.{key}": value for key, value in changes.items()}


def _smaller_parts(model: ModelConfig, layers: int, length: int) -> dict[str, Any]:
    """Each kind of layer stays, and a window still hides tokens."""
    changes: dict[str, Any] = {}
    for key, pattern in layer_patterns(model).items():
        if isinstance(pattern, tuple) and layers != model.num_layers:
            changes[key] = resized(list(dict.fromkeys(pattern)), layers)
        elif isinstance(pattern, int) and layers < pattern <= model.num_layers:
            changes[key] = layers
    if model.sliding_window and model.sliding_window < model.seq_length:
        changes["sliding_window"] = min(model.sliding_window, max(1, length // 2))
    if latent := model.multi_latent_attention:
        sizes = "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"
        changes |= {f"multi_latent_attention.{key}": 8 for key in sizes}
        changes["multi_latent_attention.q_lora_rank"] = latent.q_lora_rank and 16
    return changes


def _without_test_split(recipe: Recipe) -> dict[str, Any]:
    """The test split is always evaluated in full, and adds nothing to the validation split."""
    data = recipe.data
    if not (data.has("valid") and data.has("test")):
        return {}
    return {"data.test": None, "data.split": data.split and data.split[:2]}


def _with_available_data(
    recipe: Recipe, folder: Path, keep: Collection[str]
) -> tuple[Recipe, list[str]]:
    """Keep the recipe's data if it is local and small, or else replace it with generated data."""
    changes: dict[str, Any] = {}
    try:
        tokenizer = load_tokenizer(recipe.data.tokenizer, recipe.data.tokenizer_revision)
    except InputError as error:
        plain = "esm2" if recipe.model.is_encoder else "bytes"
        changes = {"data.tokenizer": plain, "data.tokenizer_revision": None}
        if not is_kept("model.vocab_size", keep):
            changes["model.vocab_size"] = None
        why = f"It is read as {plain}. {error}"
    else:
        try:
            if not (found := obstacles(recipe, tokenizer)):
                open_corpus(recipe)
                return recipe, []
            why = found[0]
        except InputError as error:
            why = str(error)
    note = f"Generated data stands in for the recipe's. {why}"
    return changed(recipe, {"data": _synthetic_data(recipe, folder), **changes}), [note]


def _synthetic_data(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Write files in `folder`, and return a `data` section with the recipe's names and weights."""
    data = recipe.to_dict()["data"]
    section = {key: data[key] for key in (*_KEPT, "tokenizer", "tokenizer_revision", "cache_dir")}
    section["text_field"] = "text"
    if data["split"]:  # a share such as 0.1% of so little data would hold no sample
        section["split"] = [9, *(1 if share > 0 else 0 for share in data["split"][1:])]
    for split, sources in recipe.data.sources.items():
        section[split] = []
        for source, name in zip(sources, source_names(sources), strict=True):
            path = folder / f"{split}-{name}.jsonl"
            texts = _documents(path.name, proteins=recipe.model.is_encoder)
            records = map(_as_pair, texts) if data["pairs"] else ({"text": each} for each in texts)
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
            section[split].append({"path": str(path), "name": name, "weight": source.weight})
    return section


def _documents(seed: str, proteins: bool) -> list[str]:
    draw = random.Random(seed)
    prose = " ".join(" ".join(topics.values()).split())
    texts = []
    for _ in range(_DOCUMENTS):
        length = draw.randint(10, 60) if proteins else draw.randint(20, 300)
        start = draw.randrange(len(prose) - length)
        residues = "".join(draw.choices(_RESIDUES, k=length))
        texts.append(residues if proteins else prose[start : start + length])
    return texts


def _as_pair(text: str) -> dict[str, str]:
    """Without a prompt of its own, so that no chat template fills the short rows."""
    return {"chosen": f"Say: {text}", "rejected": f"Say: {text[::-1].upper()}"}


def omitted_hooks(
    hooks: Mapping[str, Hook], keep: Collection[str], in_fp32: bool = False
) -> list[str]:
    """The hooks that trials omit. A user's subclass of a built-in stays, except a tracker's."""
    return [
        name
        for name, hook in hooks.items()
        if isinstance(hook, built_in.Watchdog)  # a trial has its own
        or (in_fp32 and isinstance(hook, built_in.QuantizationStatistics))
        or (
            (type(hook) in _EXTERNAL_HOOKS or isinstance(hook, built_in.Tracker))
            and not is_kept(f"hooks.{name}", keep)
        )
    ]


def shrink_hook(name: str, hook: Hook, keep: Collection[str], in_fp32: bool) -> None:
    """Change a hook's options in place, to suit a run of a few steps with no side effects."""
    changes: dict[str, object] = {}
    for key in type(hook).model_fields:
        value = getattr(hook, key)
        if isinstance(value, Interval) and (value.unit != "steps" or value.amount > _MAX_INTERVAL):
            changes[key] = Interval(_MAX_INTERVAL)
    if isinstance(hook, built_in.Evaluation | built_in.MultipleChoice):
        changes["samples"] = _EVALUATION_SAMPLES
    changes = {k: v for k, v in changes.items() if not is_kept(f"hooks.{name}.{k}", keep)}
    if isinstance(hook, built_in.Checkpoint):
        changes["background"] = False  # or the step of CheckpointSaved would depend on timing
    if isinstance(hook, built_in.Export):
        changes["path"] = None  # do not overwrite the real model's export
    if isinstance(hook, built_in.MixedPrecision) and in_fp32:
        changes |= {"dtype": "fp32", **dict(LowPrecision())}
    elif isinstance(hook, built_in.MixedPrecision):
        changes["backend"] = "emulated" if hook.fp8 or hook.fp4 else None
        changes["quantized_params"] = False
    for key, value in changes.items():
        setattr(hook, key, value)
