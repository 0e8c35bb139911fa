"""From a user's recipe to a like one that takes a second on a CPU."""

import json
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from megatron_bridge import hooks as built_in
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.precision import LowPrecision
from megatron_bridge.errors import InputError

BATCH_SIZE, MICRO_BATCH_SIZE, LEARNING_RATE = 4, 2, 1e-3
_LAYERS, _LENGTH, _ROOMY_LENGTH = 4, 64, 512


def shrink(
    recipe: Recipe, folder: Path, *, steps: int, keep: Collection[str], roomy: bool = False
) -> tuple[Recipe, list[str]]:
    """With notes on what a user would not expect. Keys in or under `keep` stay as they are.

    A `roomy` one has all the layers and longer rows, for hooks and data that need them.
    """
    changes = {
        "run_dir": str(folder / "run"),
        "device": "cpu",
        "kernels": "auto",
        "compile": False,
        "init_from": None,
        "train": {
            "train_iters": steps,
            "global_batch_size": BATCH_SIZE,
            "micro_batch_size": MICRO_BATCH_SIZE,
        },
        "parallel": {"overlap_grad_reduce": recipe.parallel.overlap_grad_reduce},
    }
    # Updates must stand well above rounding, and Adam must not blow up a gradient of pure noise.
    tuning: dict[str, Any] = {
        "optimizer.lr": LEARNING_RATE,
        "optimizer.min_lr": LEARNING_RATE / 2,
        "optimizer.eps": max(recipe.optimizer.eps, 1e-6),
        "scheduler": {},
        "data.cache_dir": str(folder / "cache"),
        **_model_changes(recipe, roomy),
        **_without_test_split(recipe),
    }
    small = changed(recipe, changes | {k: v for k, v in tuning.items() if not is_kept(k, keep)})
    if is_kept("data", keep) or _reads_python(recipe):
        return small, []
    return _with_data_at_hand(small, folder, keep)


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Unlike an override, a mapping takes the place of a whole section."""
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
    """Such samples have a length and fields of their own, which nothing can stand in for."""
    sources = [source for split in recipe.data.sources.values() for source in split]
    return not recipe.model.reads_tokens or any(s.kind in ("code", "given") for s in sources)


def _model_changes(recipe: Recipe, roomy: bool) -> dict[str, Any]:
    model = recipe.model
    if isinstance(model, CustomModelConfig):
        return {}
    length = min(model.seq_length, _ROOMY_LENGTH if roomy else _LENGTH)
    changes: dict[str, Any] = {
        "pretrained": None,
        "pretrained_revision": None,
        "num_layers": model.num_layers if roomy else _LAYERS,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "num_query_groups": 2 if model.query_groups < model.num_attention_heads else None,
        "kv_channels": None,
        "seq_length": model.seq_length if _reads_python(recipe) else length,
    }
    if model.moe is not None:
        changes |= {
            "moe.num_experts": model.moe.num_experts if roomy else 4,
            "moe.router_topk": min(model.moe.router_topk, 2),
            "moe.ffn_hidden_size": None,
            "moe.shared_expert_intermediate_size": model.moe.shared_expert_intermediate_size and 32,
        }
    return {f"model.{key}": value for key, value in changes.items()}


def _without_test_split(recipe: Recipe) -> dict[str, Any]:
    """It is evaluated whole, however large. Beside validation data it would show nothing new."""
    data = recipe.data
    if not (data.has("valid") and data.has("test")):
        return {}
    return {"data.test": None, "data.split": data.split and data.split[:2]}


def _with_data_at_hand(
    recipe: Recipe, folder: Path, keep: Collection[str]
) -> tuple[Recipe, list[str]]:
    from megatron_bridge.data.sources.availability import obstacles
    from megatron_bridge.data.sources.corpus import open_corpus
    from megatron_bridge.data.tokenizers import load_tokenizer

    changes: dict[str, Any] = {}
    try:
        tokenizer = load_tokenizer(recipe.data.tokenizer, recipe.data.tokenizer_revision)
    except InputError as error:
        plain = "esm2" if recipe.model.is_encoder else "bytes"
        changes = {"data.tokenizer": plain, "data.tokenizer_revision": None}
        changes |= {} if is_kept("model.vocab_size", keep) else {"model.vocab_size": None}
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
    return changed(recipe, {"data": stand_in(recipe, folder), **changes}), [note]


_DOCUMENTS = 400
_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
_KEPT = ("split", "packing", "mlm_probability", "blend", "temperature", "fixed_shares")


def stand_in(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """A `data` section with the same sources, by name and weight, whose files are in `folder`."""
    data = recipe.to_dict()["data"]
    section = {key: data[key] for key in (*_KEPT, "tokenizer", "tokenizer_revision", "cache_dir")}
    section["text_field"] = "text"
    if data["split"]:  # a thousandth of so little would hold no sample
        section["split"] = [9 * (place == 0) or int(n > 0) for place, n in enumerate(data["split"])]
    for split, sources in recipe.data.sources.items():
        section[split] = []
        for source, name in zip(sources, source_names(sources), strict=True):
            path = folder / f"{split}-{name}.jsonl"
            texts = _documents(path.name, proteins=recipe.model.is_encoder)
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            section[split].append({"path": str(path), "name": name, "weight": source.weight})
    return section


def _documents(seed: str, proteins: bool) -> list[str]:
    draw, prose = random.Random(seed), " ".join(" ".join(topics.values()).split())
    texts = []
    for _ in range(_DOCUMENTS):
        length = draw.randint(10, 60) if proteins else draw.randint(20, 300)
        start = draw.randrange(len(prose) - length)
        residues = "".join(draw.choices(_RESIDUES, k=length))
        texts.append(residues if proteins else prose[start : start + length])
    return texts


_INTERVAL = Interval(3)
_EVALUATION_SAMPLES = 6  # no multiple of the batch, so that hooks meet the rows that pad one

# These act on clocks, signals and the screen, or write beyond the run's folder.
_OUTWARD = (
    built_in.Console,
    built_in.ExitConditions,
    built_in.Export,
    built_in.FaultInjection,
    built_in.History,
    built_in.PipelineTrace,
    built_in.Preemption,
    built_in.Profiler,
    built_in.Stragglers,
    built_in.Timing,
)


def left_out(hooks: Mapping[str, Hook], keep: Collection[str], in_fp32: bool = False) -> list[str]:
    """A subclass is the user's code and stays, unless it would report to a server."""
    return [
        name
        for name, hook in hooks.items()
        if isinstance(hook, built_in.Watchdog)  # a trial has its own
        or (in_fp32 and isinstance(hook, built_in.QuantizationStatistics))
        or (
            (type(hook) in _OUTWARD or isinstance(hook, built_in.Tracker))
            and not is_kept(f"hooks.{name}", keep)
        )
    ]


def fit_to_trial(name: str, hook: Hook, keep: Collection[str], in_fp32: bool) -> None:
    changes: dict[str, object] = {
        key: _INTERVAL
        for key in type(hook).model_fields
        if isinstance(value := getattr(hook, key), Interval) and not _is_short(value)
    }
    if isinstance(hook, built_in.Evaluation):
        changes["samples"] = _EVALUATION_SAMPLES
    changes = {k: v for k, v in changes.items() if not is_kept(f"hooks.{name}.{k}", keep)}
    if isinstance(hook, built_in.Checkpoint):
        changes["background"] = False  # or the clock decides when CheckpointSaved comes
    if isinstance(hook, built_in.Export):
        changes["path"] = None  # the user's is for the real model
    if isinstance(hook, built_in.MixedPrecision):
        changes |= _precision(hook, in_fp32)
    for key, value in changes.items():
        setattr(hook, key, value)


def _is_short(interval: Interval) -> bool:
    return interval.unit == "steps" and interval.amount <= _INTERVAL.amount


def _precision(hook: built_in.MixedPrecision, in_fp32: bool) -> dict[str, object]:
    if in_fp32:
        return {"dtype": "fp32", **dict(LowPrecision())}
    return {"backend": "emulated" if hook.fp8 or hook.fp4 else None, "quantized_params": False}
