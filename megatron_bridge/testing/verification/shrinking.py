"""From a user's recipe to a like one that takes a second on a CPU."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.errors import InputError
from megatron_bridge.testing.verification.stand_in import stand_in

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
