"""Derives the recipe for `eval` from a checkpoint. Stored code is imported only if trusted."""

import logging
from typing import Any

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.config.loading import Overrides, overridden_keys, take_secrets, with_overrides
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.secret_references import references_in
from megatron_bridge.config.secrets import masked
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.sources import GIVEN
from megatron_bridge.core.events import ModelBuilt
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import BUILT_IN, MultipleChoice
from megatron_bridge.hooks.multiple_choice.tasks import read_task
from megatron_bridge.planning.hook_catalog import HookCatalog, default_hooks
from megatron_bridge.planning.hook_setup import hooks_from_entries
from megatron_bridge.planning.plan import Datasets, with_datasets
from megatron_bridge.planning.trust import is_multiple_choice, refuse_stored_code, values_to_use
from megatron_bridge.storage.locations import Location

# A plan needs training data. When only hooks question the model, this stands in, and is never read.
NO_DATA: Datasets = {"no_data": [[0, 0]]}

_log = logging.getLogger(__name__)


def evaluation_recipe(
    run_dir: Location,
    manifest: Manifest,
    overrides: Overrides,
    datasets: Datasets,
    split: Split,
    world_size: int,
    trust_code: bool,
) -> Recipe:
    """If there is no data for `split`, the recipe's only source is `NO_DATA`."""
    stored = DataConfig.model_validate(manifest.recipe["data"])
    hooks: dict[str, Any] = dict.fromkeys(set(default_hooks(stored)) - {"source_metrics"}, False)
    hooks |= {"evaluation": False, "mixed_precision": {"dtype": manifest.precision.dtype}}
    if trust_code:
        hooks |= _patching_hooks(manifest)
    hooks |= _built_in_patching_hooks(manifest)
    hooks |= _multiple_choice_hooks(run_dir, manifest, overrides, trust_code)
    unused: dict[str, Any] = dict.fromkeys(["parallel", "scheduler", "optimizer"])
    unused |= {"init_from": None, "branch_from": None}
    changes = {"device": "auto", "hooks": hooks, "data": _without_blend(stored)}
    needed = manifest.recipe | unused | changes
    values = values_to_use(needed, run_dir, overrides, trust_code)
    data = with_datasets(Recipe.from_dict(values), datasets).data.model_dump(mode="json")
    if data[split] is not None and split != "train":
        # The training data is not needed then, and may not be on this machine.
        data |= {"train": data[split], "valid": None, "test": None, "split": None}
        data[split] = data["train"]
    values |= {"data": data}
    recipe = Recipe.from_dict(values)
    if not recipe.data.has(split):
        data = _without_blend(recipe.data) | dict.fromkeys(["valid", "test", "split", "pairs"])
        values |= {"data": data | {"train": [GIVEN + name for name in NO_DATA]}, "loss": None}
        recipe = Recipe.from_dict(values)
    if not trust_code:
        refuse_stored_code(recipe, needed, overrides, builds_model=True)
    size = recipe.train.micro_batch_size
    train = {"train_iters": 1, "micro_batch_size": size, "global_batch_size": size * world_size}
    return Recipe.from_dict(values | {"train": train})


def _built_in_patching_hooks(manifest: Manifest) -> dict[str, Any]:
    """Entries from the hooks' saved state, since a hook given in Python is not in the recipe."""
    entries = {}
    for name, state in manifest.hooks.items():
        options = (state or {}).get("built_in_options")
        if options and hasattr(BUILT_IN.get(name), ModelBuilt.handler):
            entries[name] = {key: value for key, value in options.items() if key != "type"}
    return entries


def _patching_hooks(manifest: Manifest) -> dict[str, Any]:
    entries = manifest.recipe["hooks"]
    stored = {"hooks": entries}
    resolved, _ = take_secrets(with_overrides(stored, (), references=references_in(stored)))
    built, problems = hooks_from_entries(resolved["hooks"], HookCatalog())
    for problem in problems:  # not an error, since the hook may not patch the model
        _log.warning("Left out of the evaluation: %s", problem)
    return {name: entries[name] for name in built if hasattr(built[name], ModelBuilt.handler)}


def _multiple_choice_hooks(
    run_dir: Location, manifest: Manifest, overrides: Overrides, trust_code: bool
) -> dict[str, Any]:
    """The run's own tasks. Those that cannot be read here must not prevent the evaluation."""
    overridden = [f"{key}." for key in overridden_keys(overrides)]
    entries = {}
    for name, stored in manifest.recipe["hooks"].items():
        if not is_multiple_choice(name, stored):
            continue
        tasks = stored.get("tasks")
        # An override replaces a list, but would be merged into a single entry.
        entry = {"type": "multiple_choice", "tasks": tasks if isinstance(tasks, list) else [tasks]}
        try:
            if not any(key.startswith(f"hooks.{name}.") for key in overridden):
                values = values_to_use({"hooks": {name: entry}}, run_dir, (), trust_code)
                resolved = take_secrets(values)[0]["hooks"][name]
                for task in MultipleChoice(tasks=resolved["tasks"]).tasks:
                    read_task(task)
        except InputError as error:
            _log.warning("Left out of the evaluation: hooks.%s: %s", name, masked(str(error)))
        else:
            entries[name] = entry
    return entries


def _without_blend(data: DataConfig) -> dict[str, Any]:
    train = tuple(source.model_copy(update={"weight": None}) for source in data.train)
    changes = {"train": train, "blend": "even", "temperature": None, "fixed_shares": False}
    return data.model_copy(update=changes).model_dump(mode="json")
