"""The rule of trust for the recipe that a run or a checkpoint stores.

Its data and its tokenizer are read. Its code is imported, and its secrets are resolved, only if the
user trusts it. It never chooses where anything is written.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.parts import check_parts
from megatron_bridge.checkpoint.run_folder import ROLLBACKS
from megatron_bridge.config.loading import Overrides, read_values, with_overrides
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.references import absolute_reference
from megatron_bridge.config.secret_references import leaves, options, references_in
from megatron_bridge.config.stored import ASK_FOR_TRUST, RECIPE_FILE, read_stored_values
from megatron_bridge.errors import InputError
from megatron_bridge.families.catalog import TRANSFORMERS
from megatron_bridge.storage.links import check_inside
from megatron_bridge.storage.locations import Location

_BUILT_IN_LOSS = re.compile(r"megatron_bridge\.losses:\w+")
_log = logging.getLogger(__name__)


def values_to_use(
    stored: Mapping[str, Any], run_dir: Location, overrides: Overrides, trust_code: bool
) -> dict[str, Any]:
    """Stored values with the user's overrides. `run_dir` is where the run was found."""
    is_local = isinstance(run_dir, Path)
    folder = run_dir if isinstance(run_dir, Path) else Path.cwd() / run_dir.name  # never written
    own = {**stored, "run_dir": str(folder), "remote_dir": None if is_local else str(run_dir)}
    if isinstance(data := own.get("data"), dict):
        own["data"] = data | {"cache_dir": None}
    if isinstance(model := own.get("model"), dict) and (trust_code or "trust_code" in model):
        own["model"] = model | {"trust_code": trust_code}
    references = references_in(own) if trust_code else {}
    values = with_overrides(own, overrides, folder=folder, references=references)
    if not trust_code and (needed := references_in(values)):
        raise InputError(
            f"this needs the secret {'.'.join(min(needed))}, and no variable that a run names is "
            f"read unasked. {ASK_FOR_TRUST}"
        )
    return values


def refuse_stored_code(
    recipe: Recipe, stored: Mapping[str, Any], overrides: Overrides, *, builds_model: bool
) -> None:
    """Refuse the code in `recipe` that the user has not named in `overrides`."""
    # An option's type is unknown until its class is imported, so any `a:b` counts as code.
    in_store = {text for _, text in options(stored) if isinstance(text, str)}
    hooks = {n: entry for n, entry in recipe.hooks.items() if not is_multiple_choice(n, entry)}
    entries = {"hooks": hooks, "loss": {"terms": recipe.loss.terms}}
    named: list[str] = []
    if builds_model:
        own_layers = recipe.model.layers.given().values() if recipe.model.layers else ()
        named += [recipe.model.family, *(entry["type"] for entry in own_layers)]
    named += [text for _, text in options(entries) if isinstance(text, str) and text in in_store]
    named += [recipe.data.strategy]
    named = [text for text in named if ":" in text and not _BUILT_IN_LOSS.fullmatch(text)]
    sources = (source for split in recipe.data.sources.values() for source in split)
    named += [source.path for source in sources if source.kind == "code"]
    given = (text for _, text in leaves(with_overrides({}, overrides)) if isinstance(text, str))
    asked = set(map(absolute_reference, given))
    if code := [text for text in dict.fromkeys(named) if absolute_reference(text) not in asked]:
        raise InputError(
            f"this needs {' and '.join(code)}, and nothing that a run names is imported unasked. "
            + ASK_FOR_TRUST
        )


def is_multiple_choice(name: str, entry: Any) -> bool:
    """Whether a hook's entry is for the built-in `multiple_choice`, whose options name no code."""
    built_in = "multiple_choice", "megatron_bridge.hooks:MultipleChoice"
    return isinstance(entry, dict) and (entry.get("type") or name) in built_in


def note_unused_cache(stored: Mapping[str, Any], recipe: Recipe) -> None:
    if (cache_dir := stored["data"].get("cache_dir")) and recipe.data.cache_dir is None:
        _log.info("Using the default token cache. For the run's, add data.cache_dir=%r.", cache_dir)


def data_recipe(run_dir: Location, overrides: Overrides, trust_code: bool) -> Recipe:
    """The recipe in a run's folder, for reading its data."""
    for name in (ROLLBACKS, "metrics.jsonl"):
        check_inside(run_dir / name, run_dir)
    for checkpoint in listing.committed(run_dir):
        check_parts(checkpoint)
    if trust_code and isinstance(run_dir, Path):  # a remote run's recipe has no `base` to follow
        written = read_values(run_dir / RECIPE_FILE, {"run_dir": "."})
        stored = Recipe.from_dict(_without_options(written)).to_dict()
    else:
        stored = _without_options(read_stored_values(run_dir))
    recipe = Recipe.from_dict(values_to_use(stored, run_dir, overrides, trust_code))
    if not trust_code:
        refuse_stored_code(recipe, stored, overrides, builds_model=False)
    note_unused_cache({"data": {}} | stored, recipe)
    return recipe


def _without_options(values: dict[str, Any]) -> dict[str, Any]:
    if isinstance(model := values.get("model"), dict) and model.get("family") != TRANSFORMERS:
        values = values | {"model": {key: model[key] for key in model if key != "options"}}
    return values | {"hooks": None, "loss": None}
