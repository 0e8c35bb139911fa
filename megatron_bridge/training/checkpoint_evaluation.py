"""Evaluates a checkpoint outside any run. Nothing is written."""

from pathlib import Path
from typing import Any

from megatron_bridge.checkpoint.folder import open_newest
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.config.data import GIVEN, DataConfig
from megatron_bridge.config.errors import InputError, suggest
from megatron_bridge.config.loading import Overrides, with_overrides
from megatron_bridge.config.placement import Placement
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections import Split
from megatron_bridge.core.events import LIVE
from megatron_bridge.training.continuity import check_weights_fit
from megatron_bridge.training.given_datasets import Datasets, with_datasets
from megatron_bridge.training.hook_setup import GivenHooks, default_hooks
from megatron_bridge.training.notices import show_notices
from megatron_bridge.training.plan import Plan, make_plan
from megatron_bridge.training.run_folder import RunFolder

_WITHHELD = f"{GIVEN}withheld:"


def evaluate_checkpoint(
    path: str | Path,
    overrides: Overrides = (),
    hooks: GivenHooks = (),
    *,
    datasets: Datasets | None = None,
    split: Split = "valid",
    samples: int | None = None,
    weights: str | None = None,
    placement: Placement | None = None,
) -> dict[str, float]:
    """The metrics of a checkpoint, or of a run's newest, named as in `metrics.jsonl`.

    `overrides` apply to the checkpoint's recipe, less its layout and its hooks: nothing that a
    checkpoint names is imported. `weights` is `live` or a parameter state's name; by default it is
    the live weights and each state that began as a copy of them, such as an EMA.
    """
    show_notices()
    placement = placement or Placement.from_environment()
    path, manifest = open_newest(Path(path).absolute())
    stand_ins = [
        name for name, each in manifest.parameter_states.items() if each.initial == "weights"
    ]
    if weights not in (None, *(known := [LIVE, *manifest.parameter_states])):
        raise InputError(
            f"{path} has no weights called {weights!r}. {suggest(str(weights), known)}"
        )
    recipe = _recipe(manifest, overrides, datasets or {}, split, placement.world_size)
    plan = make_plan(recipe, hooks, placement.world_size, datasets=datasets, to_train=False)
    check_weights_fit(plan, path, manifest)
    names = [LIVE, *stand_ins] if weights is None else [weights]
    return _evaluate(plan, placement, (path, manifest), split, samples, names)


def _recipe(
    manifest: Manifest, overrides: Overrides, datasets: Datasets, split: Split, world_size: int
) -> Recipe:
    stored = DataConfig.model_validate(manifest.recipe["data"])
    hooks: dict[str, Any] = dict.fromkeys(set(default_hooks(stored)) - {"source_metrics"}, False)
    hooks |= {"evaluation": False, "mixed_precision": {"dtype": manifest.precision.dtype}}
    unused: dict[str, Any] = dict.fromkeys(["parallel", "scheduler", "optimizer", "init_from"])
    data = _without_code(stored).model_dump(mode="json")
    values = with_overrides(
        manifest.recipe | unused | {"device": "auto", "hooks": hooks, "data": data}, overrides
    )
    data = with_datasets(Recipe.from_dict(values), datasets).data.model_dump(mode="json")
    if data[split] is not None and split != "train":
        # The training data is not needed then, and may be far away.
        data |= dict.fromkeys(["valid", "test", "split"]) | dict.fromkeys(
            ["train", split], data[split]
        )
    recipe = Recipe.from_dict(values := values | {"data": data})
    for source in recipe.data.train:
        if source.path.startswith(_WITHHELD):
            code, key = source.path.removeprefix(_WITHHELD), split if data[split] else "train"
            raise InputError(
                f"the run's data comes from {code}, and nothing that a checkpoint names is "
                f"imported. If you trust it, add data.{key}={code}."
            )
    if not recipe.data.has(split):
        raise InputError(f"the run had no {split} data. Give some, as in data.{split}=FILE.")
    size = recipe.train.micro_batch_size
    train = {"train_iters": 1, "micro_batch_size": size, "global_batch_size": size * world_size}
    return Recipe.from_dict(values | {"train": train})


def _without_code(data: DataConfig) -> DataConfig:
    """And without a blend, for which an evaluation has no use."""
    changes: dict[str, Any] = {"blend": "even", "temperature": None, "fixed_shares": False}
    for split, sources in data.sources.items():
        changes[split] = tuple(
            each.model_copy(
                update={"weight": None, "path": _WITHHELD * (each.kind == "code") + each.path}
            )
            for each in sources
        )
    return data.model_copy(update=changes)


def _evaluate(
    plan: Plan,
    placement: Placement,
    checkpoint: tuple[Path, Manifest],
    split: Split,
    samples: int | None,
    names: list[str],
) -> dict[str, float]:
    # Bad input need not wait for torch.
    from megatron_bridge.engine.connection import connect
    from megatron_bridge.training.assembly import assemble
    from megatron_bridge.training.branching import WeightSource
    from megatron_bridge.training.evaluation import evaluate_requested
    from megatron_bridge.training.run import HookRun, RunState

    with connect(plan.recipe, placement) as world:
        run = RunState(plan, world, RunFolder(plan.recipe.run_dir))
        source = WeightSource(run, *checkpoint)
        assemble(run, source)
        run.progress = source.manifest.progress
        source.load_states(names)
        for name in names:
            HookRun(run).request_eval(split=split, samples=samples, weights=name)
        run.agreement.exchange()
        results = {name: value for each in evaluate_requested(run) for name, value in each.items()}
        run.engine.close()
        if errors := run.end("finished", "evaluated"):
            raise errors[0]
    return {"step": run.progress.step} | results
