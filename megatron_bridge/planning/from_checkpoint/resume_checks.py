"""Checks that a recipe fits the checkpoint that it resumes, or the weights it starts from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.index import open_index
from megatron_bridge.checkpoint.manifest import Damaged, Manifest
from megatron_bridge.checkpoint.parts import check_parts, open_checkpoint
from megatron_bridge.config.recipe import (
    MegatronFolder,
    Recipe,
    home_key,
    home_of,
    starting_checkpoints,
    with_references_of,
)
from megatron_bridge.config.secret_references import is_secret_key, redacted
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.moe import BALANCING_KEYS
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig, read_model
from megatron_bridge.config.units import Interval
from megatron_bridge.convert.megatron.index import is_megatron_checkpoint, read_megatron_index
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.optimizer_plan import OptimizerPlan, changed_classes
from megatron_bridge.core.saved_state import WEIGHTS, stored_weights
from megatron_bridge.errors import InputError, RecipeError, RestartableError
from megatron_bridge.planning.from_checkpoint.average_checks import check_can_average
from megatron_bridge.planning.from_checkpoint.data_changes import refused_at_resume
from megatron_bridge.storage.hub import Repository
from megatron_bridge.storage.locations import Location

if TYPE_CHECKING:
    from megatron_bridge.data.sources.corpus import Corpus

# `init_from` and `branch_from` allow these to differ, since no weight changes its meaning.
_FREE_WITH_INIT_FROM = (
    *("dropout", "rotary_base", "rope_scaling", "sliding_window", "norm_epsilon"),
    *("window_attn_skip_freq", "window_rotary_base"),
    *("init_method_std", "pretrained", "pretrained_revision", "load_weights"),
)
# A custom model stores only the keys that were set. Adding one of these changes the model too.
_CUSTOM_KEYS = {
    f"model.{key}"
    for key in (
        *("base_family", "sliding_window", "window_attn_skip_freq", "no_rope_freq"),
        *("softmax_scale", "attn_logit_softcapping", "final_logit_softcapping", "add_bias_linear"),
    )
}


def check_resume_or_start(recipe: Recipe, corpus: "Corpus", optimizers: OptimizerPlan) -> None:
    """Check against the run's newest checkpoint or, if it has none, its initial weights."""
    home, key = home_of(recipe), home_key(recipe)
    for newest in listing.committed(home)[-1:]:
        check_parts(newest)
    manifest = next(listing.manifests_newest_first(home), None)
    refused = list(_refused_at_resume(recipe, corpus, manifest)) if manifest else []
    if manifest and not refused:
        path = listing.checkpoint_path(home, manifest.progress.step)
        refused = optimizer_changes(recipe, optimizers, path, manifest)
    if refused:
        raise RecipeError(
            f"{home} holds a run that cannot go on with this recipe:"
            + "".join(f"\n  - {change}" for change in refused)
            + f"\nUndo that, or choose another {key}. There, branch_from can go on with other "
            "sources, another seq_length or another optimizer, and init_from can start a new run "
            "from this one's weights."
        )
    if listing.committed(home):
        return
    if damaged := listing.with_suffix(home, listing.DAMAGED):
        raise RecipeError(
            f"{key}: all that is left of this run's checkpoints is {damaged[-1]}. "
            f"Restore one from a copy, or choose another {key} to start again."
        )
    if recipe.branch_from is not None:  # it has checks of its own
        return
    if recipe.init_from is not None:
        try:
            _check_init_from(recipe, corpus)
        except RestartableError:
            raise
        except InputError as error:
            raise RecipeError(f"init_from: {error}") from None
    elif recipe.model.pretrained and recipe.model.load_weights:
        try:  # download now, while no watchdog runs and no rank waits
            Repository(recipe.model.pretrained, recipe.model.pretrained_revision).weight_files()
        except InputError as error:
            raise RecipeError(f"model.pretrained: {error}") from None


def _check_init_from(recipe: Recipe, corpus: "Corpus") -> None:
    if isinstance(start := recipe.init_from, MegatronFolder):
        read_megatron_index(start.path)  # its shapes are checked against the model once built
    checkpoints = []
    for source in starting_checkpoints(start):
        if isinstance(source, Path) and is_megatron_checkpoint(source):
            raise InputError(
                f"{source} is a checkpoint of Megatron's. Those hold pickles, which are read only "
                f"if you ask. If you trust it, write init_from={MegatronFolder(source)}"
            )
        checkpoints.append(open_checkpoint(source))
        check_weights_fit(recipe, corpus, *checkpoints[-1])
    if len(checkpoints) > 1:
        check_can_average(checkpoints)


def check_weights_fit(recipe: Recipe, corpus: "Corpus", path: Location, manifest: Manifest) -> None:
    if refused := other_model(recipe, corpus, manifest):
        raise InputError(
            f"{path} holds another model ({'; '.join(refused)}). Use the checkpoint's values."
        )


def other_model(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> list[str]:
    """The changes under which the checkpoint's weights would not fit, or mean something else."""
    model, stored = recipe.model, read_model(manifest.recipe["model"])
    free = [*_FREE_WITH_INIT_FROM, "options"]  # a custom model's; its shapes are checked later
    has_no_table = model.has_rope or isinstance(model, TransformersModelConfig)
    if has_no_table or model.positions == stored.positions:
        free += ["seq_length", "max_position_embeddings"]
    return list(_model_changes(recipe, corpus, manifest, free))


def applied_changes(
    recipe: Recipe, hooks: Mapping[str, Hook], manifest: Manifest, world_size: int
) -> list[str]:
    """The settings that differ from the checkpoint's, for the log of a resume or a branch."""

    def settings(recipe: dict[str, Any], ranks: int) -> dict[str, Any]:
        places = dict.fromkeys(["run_dir", "remote_dir", "init_from", "branch_from"])
        return {"ranks": ranks} | _flatten(recipe | places)

    before = settings(with_references_of(recipe, manifest.recipe), manifest.world_size)
    now = settings(recipe.to_dict(), world_size)
    # The hook numeric_checks mirrors a section of the recipe, whose keys are listed anyway.
    added = [name for name in hooks if name not in (*manifest.hooks, "numeric_checks")]
    removed = [name for name in manifest.hooks if name not in (*hooks, "numeric_checks")]
    given = {name: hooks[name] for name in manifest.given_hooks if name in hooks}
    before |= _flatten({"hooks": {name: manifest.given_hooks[name] for name in given}})
    now |= _flatten({"hooks": {name: plain_options(hook) for name, hook in given.items()}})
    announced = tuple(f"hooks.{name}." for name in added + removed)
    # A key that the stored recipe lacks is new in this release, unless users choose such keys.
    chosen = ("hooks.", "loss.terms.", "model.options.", "optimizer.", *(f"{k}." for k in before))
    keys = [key for key in before | now if key in before or key.startswith(chosen)]
    keys = [key for key in keys if not f"{key}.".startswith(announced)]
    for key, default in _hook_defaults(hooks):
        if key in before or key in now:  # an option that is left out is not a null one
            for side in before, now:
                if side.setdefault(key, default) is None:
                    side[key] = "null"
    return [
        *_differences({key: before.get(key) for key in keys}, now),
        *(f"hook {name}: added" for name in added),
        *(f"hook {name}: removed" for name in removed),
        *(
            f"{rate.setting} {rate.value:g} of hook {rate.hook}: no longer applies"
            for rate in manifest.optimizer.rates
            if rate.hook in removed
        ),
    ]


def plain_options(hook: Hook) -> dict[str, str]:
    """The class and the numeric options of a hook from Python. Other options may hold secrets."""
    plain = {k: v for k, v in hook if v is None or isinstance(v, int | float | Interval)}
    shown = {key: "null" if value is None else str(value) for key, value in plain.items()}
    return {"type": type(hook).__name__} | shown


def _hook_defaults(hooks: Mapping[str, Hook]) -> Iterator[tuple[str, object]]:
    for name, hook in hooks.items():
        for option, field in type(hook).model_fields.items():
            if isinstance(field.default, int | float | str | Interval):
                yield f"hooks.{name}.{option}", field.default


def kernel_changes(manifest: Manifest, kernels: Mapping[str, str]) -> list[str]:
    """Kernels round differently, so after a change the resumed run is not bitwise identical."""
    first_release = {"compiled": "eager", "grouped": "sequential"}
    before = manifest.kernels or {p: first_release.get(name, name) for p, name in kernels.items()}
    return [
        f"{part} kernel: {_show(before.get(part))} -> {_show(kernels.get(part))}"
        for part in {**before, **kernels}
        if before.get(part) != kernels.get(part)
    ]


def validation_changes(corpus: "Corpus", manifest: Manifest) -> list[str]:
    """The recipe does not show them if a file was changed in place."""
    return [
        f"data.{split}: other samples, so its metrics do not compare with earlier ones"
        for split, fingerprints in corpus.fingerprints.items()
        if split != "train" and manifest.data.get(split, fingerprints) != fingerprints
    ]


def resume_notes(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> list[str]:
    """What the log of a resume says besides the settings that differ."""
    notes = validation_changes(corpus, manifest)
    if (was := manifest.progress.epoch_size) != (now := corpus.size("train")):
        moves = "train_epochs" if recipe.train.train_epochs else "any interval in epochs"
        notes.append(
            f"data.train: an epoch had {was or 'endless'} samples and now has "
            f"{now or 'endless'}, which changes {moves}"
        )
    is_new = recipe.to_dict()["branch_from"] not in (None, manifest.recipe.get("branch_from"))
    if is_new and manifest.parent:
        notes.append(f"branch_from: not read, since this run began at {manifest.parent.checkpoint}")
    return notes


def seed_change(recipe: Recipe, manifest: Manifest) -> Iterator[str]:
    return _differences({"seed": manifest.recipe["seed"]}, {"seed": recipe.seed})


def _refused_at_resume(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> Iterator[str]:
    yield from seed_change(recipe, manifest)
    yield from _model_changes(recipe, corpus, manifest, free=[])
    if manifest.tokenizer == corpus.tokenizer.fingerprint:  # otherwise all tokens differ
        yield from refused_at_resume(recipe, corpus, manifest)


def optimizer_changes(
    recipe: Recipe, optimizers: OptimizerPlan, path: Location, manifest: Manifest
) -> list[str]:
    if recipe.optimizer.is_only_adamw and not manifest.optimizer.classes:
        return []
    try:
        index = open_index(path, manifest, check_all=False)
    except Damaged:  # the ranks find an intact checkpoint, and check that
        return []
    shapes = {name: tuple(index[WEIGHTS + name].shape) for name in stored_weights(index)}
    settings = optimizers.settings(shapes, manifest.vocab_size)
    return list(changed_classes(manifest.optimizer.labels(index), settings))


def _model_changes(
    recipe: Recipe, corpus: "Corpus", manifest: Manifest, free: list[str]
) -> Iterator[str]:
    def settings(model: ModelConfig, vocab_size: int) -> dict[str, Any]:
        values: dict[str, Any] = model.explicit() | {"vocab_size": vocab_size}
        if model.is_built_in and model.moe is not None:
            values["moe"] = {k: v for k, v in values["moe"].items() if k not in BALANCING_KEYS}
        return {f"model.{k}": v for k, v in values.items() if k not in ignored}

    stored = read_model(with_references_of(recipe, manifest.recipe)["model"])
    ignored = [*free, "recompute_granularity", "recompute_modules", "pretrained_config"]
    if stored.kv_channels is None and recipe.model.kv_channels is None:
        ignored.append("kv_channels")  # it is derived from the other sizes
    before, after = settings(stored, manifest.vocab_size), settings(recipe.model, corpus.vocab_size)
    if "model.options" in after:  # a custom model's, whose secrets are compared as references
        after["model.options"] = recipe.to_dict()["model"].get("options", {})
    yield from _differences(dict.fromkeys(after.keys() & _CUSTOM_KEYS) | before, after)
    if manifest.tokenizer != corpus.tokenizer.fingerprint:
        was, now = manifest.recipe["data"]["tokenizer"], recipe.data.tokenizer
        note = ", whose files have changed" if was == now else ""
        yield f"data.tokenizer: {was} -> {now}{note}"


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in before.items():
        if now.get(key) != value:
            was, new = (_show(redacted(each, is_secret_key(key))) for each in (value, now.get(key)))
            yield f"{key}: {was} -> {new}"


def _show(value: object) -> str:
    return "unset" if value is None else str(value)


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and not any(name[:1].isdigit() for name in value):
            flat |= _flatten(value, f"{prefix}{key}.")
            if not value and prefix == "loss.terms.":
                flat[prefix + key] = "on"  # a term with its default options
        else:
            flat[prefix + key] = value
    return flat
