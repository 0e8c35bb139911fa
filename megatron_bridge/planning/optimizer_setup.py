"""Finds the classes and the function that a recipe's `optimizer` and `scheduler` name."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.references import import_reference, reference_of
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.optimizer import ADAM_KEYS, ADAMW, MUON, OptimizerConfig
from megatron_bridge.config.sections.sources import GIVEN
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.optimizer_plan import LRDecay, OptimizerChoice, OptimizerPlan
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.errors import InputError, RecipeError, closest, first_line, suggest

GivenOptimizer = type | None

_MUON = "megatron_bridge.optimizers:Muon"
_ELEMENTWISE = (
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_ABOUT_GPUS = re.compile("cuda|gpu|triton", re.IGNORECASE)


def with_optimizer(recipe: Recipe, given: GivenOptimizer) -> Recipe:
    """The recipe with a class from Python as its `optimizer.name`."""
    if given is None:
        return recipe
    if not isinstance(given, type):
        raise InputError(
            f"`optimizer` takes a class, such as torch.optim.SGD, not {given!r:.60}. "
            "Give its arguments as optimizer.options."
        )
    try:
        name = reference_of(given)
    except InputError:  # a class from a notebook has no name to import
        name = GIVEN + given.__name__
    section = recipe.optimizer.model_copy(update={"name": name})
    return recipe.model_copy(update={"optimizer": section})


def plan_optimizers(recipe: Recipe, given: GivenOptimizer = None) -> OptimizerPlan:
    """Imports torch only for a class other than the built-in AdamW, or for its options."""
    config, known = recipe.optimizer, list[OptimizerChoice]()

    def choose(key: str, name: str, options: dict[str, Any], elementwise: bool | None) -> Any:
        kind = given if given and name == config.name else _import_class(key, name)
        choice = _choice(key, kind, options, elementwise, config)
        # Equal choices share one optimizer object.
        known.append(next((c for c in known if vars(replace(c, key=key)) == vars(choice)), choice))
        return known[-1]

    default = choose("optimizer", config.name, config.options, config.elementwise)
    of_groups = []
    for number, group in enumerate(config.groups):
        options, elementwise = group.options, group.elementwise
        if group.name is None:
            options = config.options | options
            elementwise = config.elementwise if elementwise is None else elementwise
        key = f"optimizer.groups.{number}"
        of_groups.append(choose(key, group.name or config.name, options, elementwise))
    adamw = choose("optimizer", ADAMW, {}, None)
    return OptimizerPlan(config, default, tuple(of_groups), adamw, _lr_decay(recipe))


def try_optimizers(
    plan: OptimizerPlan, recipe: Recipe, hooks: Mapping[str, Hook], world_size: int
) -> list[str]:
    """Run each class on small CPU tensors. Raises if one fails, and returns any warnings."""
    if plan.config.is_only_adamw and not any(_has_options(each) for each in plan.choices):
        return []
    import torch

    from megatron_bridge.engine.optim.updaters.probe import probe, warnings_about

    axes: dict[OptimizerChoice, set[int]] = {choice: {2} for choice in plan.choices}
    may_change = any(hasattr(hook, "on_model_built") for hook in hooks.values())
    is_known = not (may_change or isinstance(recipe.model, CustomModelConfig))
    if is_known:
        shapes, axes = parameter_shapes(recipe.model, vocab_size=1), {}
        for name, each in plan.settings(shapes, vocab_size=1).items():
            axes.setdefault(each.choice, set()).add(len(shapes[name]))
    used = [*axes, plan.adamw] if any(c.takes_hidden_matrices_only for c in axes) else list(axes)
    notes = list(plan.unused_settings(dict.fromkeys(used)))
    for choice in axes:
        try:
            traits = probe(choice, axes[choice], torch.device("cpu"))
        except RecipeError as error:
            cause = str(error.__cause__)
            if recipe.device != "cpu" and _ABOUT_GPUS.search(cause):
                continue  # the ranks try it again, on their devices
            if is_known or not _takes_vectors(choice):
                raise
        else:
            notes += warnings_about(choice, traits, world_size)
    return notes


def _takes_vectors(choice: OptimizerChoice) -> bool:
    import torch

    from megatron_bridge.engine.optim.updaters.probe import probe

    try:
        probe(choice, [1], torch.device("cpu"))
    except RecipeError:
        return False
    return True


def _has_options(choice: OptimizerChoice) -> bool:
    return bool(choice.arguments.keys() - {"lr", "weight_decay", "fused", *ADAM_KEYS})


def _import_class(key: str, name: str) -> Any:
    if name == ADAMW:
        return None
    if name.startswith(GIVEN):
        raise RecipeError(
            f"{key}.name: the class {name.removeprefix(GIVEN)} was given in Python, and has no "
            "name to import. Give it as `optimizer=`."
        )
    try:
        return import_reference(_MUON if name == MUON else name)
    except InputError as error:
        raise RecipeError(f"{key}.name: {error}") from None


def _choice(
    key: str, kind: Any, options: dict[str, Any], elementwise: bool | None, config: OptimizerConfig
) -> OptimizerChoice:
    shared: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    adams = {"betas": config.betas, "eps": config.eps}
    if kind is None:
        if options:
            import torch

            keywords, _ = _keywords(torch.optim.AdamW)
            _check_options(key, ADAMW, options, keywords)
            options = _like_defaults(options, keywords)
        if chosen := sorted(options.keys() & {"fused", "foreach", "capturable", "differentiable"}):
            raise RecipeError(
                f"{key}.options.{chosen[0]}: adamw is always fused. Remove it, or name "
                "torch.optim:AdamW."
            )
        arguments = shared | adams | options | {"fused": True}
        return OptimizerChoice(key, ADAMW, None, arguments, elementwise is not False)
    _check_class(key, kind)
    label, (keywords, takes_any) = _label(kind), _keywords(kind)
    if not takes_any:
        _check_options(key, label, options, keywords)
    options = _like_defaults(options, keywords)
    doubts = tuple(
        f"{name}: only **kwargs takes it, so {label} may ignore it. Did you mean {match}?"
        for name in options
        if name not in keywords and (match := closest(name, keywords))
    )
    shared |= {name: value for name, value in adams.items() if name in config.model_fields_set}
    arguments = {name: shared[name] for name in shared if takes_any or name in keywords}
    if elementwise is None:
        is_listed = _is_torchs(kind) and kind.__name__ in _ELEMENTWISE
        elementwise = is_listed or getattr(kind, "elementwise", False) is True
    hidden_only = getattr(kind, "hidden_matrices_only", False) is True
    return OptimizerChoice(key, label, kind, arguments | options, elementwise, hidden_only, doubts)


def _check_class(key: str, kind: Any) -> None:
    import torch

    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        name = getattr(kind, "__name__", type(kind).__name__)
        raise RecipeError(f"{key}.name: {name} is not a subclass of torch.optim.Optimizer.")
    try:
        inspect.signature(kind.step).bind("self")
    except TypeError:
        raise RecipeError(
            f"{key}.name: {kind.__name__}.step needs a closure, but a step has only one forward "
            "and backward pass. Choose an optimizer whose step() takes no arguments."
        ) from None


def _check_options(key: str, label: str, options: dict[str, Any], known: dict[str, Any]) -> None:
    choices = [each for each in known if each not in ("lr", "weight_decay", *ADAM_KEYS)]
    if problems := [
        f"{key}.options.{name}: {label} has no such option. "
        + (suggest(name, choices) if choices else "Remove it.")
        for name in options
        if name not in known
    ]:
        raise RecipeError(*problems)


def _like_defaults(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Reads a quoted number or truth value as other keys do. The text "false" would be true."""
    read = {k: str(v) if isinstance(v, str) else v for k, v in options.items()}  # not Located
    for name, value in read.items():
        if isinstance(value, str) and type(default := defaults.get(name)) in (bool, int, float):
            with suppress(ValidationError):  # the class may also take a word, such as "auto"
                kind: Any = bool if isinstance(default, bool) else int | float
                read[name] = TypeAdapter(kind).validate_python(value)
    return read


def _keywords(kind: type) -> tuple[dict[str, Any], bool]:
    """A constructor's defaults, with its bases' if it takes `**kwargs`; and if any key will do."""
    keywords: dict[str, Any] = {}
    for constructor in _constructors(kind):
        parameters = list(inspect.signature(constructor).parameters.values())
        named = (p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        own = {each.name: each.default for each in named if each.name != "params"}
        if "defaults" in own:  # like torch's base class, it is not given the keywords
            break
        keywords = own | keywords
        if parameters[-1].kind is not parameters[-1].VAR_KEYWORD:
            return keywords, False
    return keywords, True


def _constructors(kind: type) -> Iterator[Callable[..., Any]]:
    import torch

    for base in kind.__mro__[: kind.__mro__.index(torch.optim.Optimizer)]:
        if "__init__" in vars(base):
            yield vars(base)["__init__"]


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim")


def _label(kind: type) -> str:
    if _is_torchs(kind):
        return ADAMW if kind.__name__ == "AdamW" else f"torch.optim:{kind.__name__}"
    return MUON if kind.__module__ == "megatron_bridge.optimizers.muon" else kind.__name__


def _lr_decay(recipe: Recipe) -> LRDecay | None:
    reference, key = recipe.scheduler.lr_decay_style, "scheduler.lr_decay_style"
    if ":" not in reference:
        return None
    try:
        function: Any = import_reference(reference)
    except InputError as error:
        raise RecipeError(f"{key}: {error}") from None

    def checked(progress: float) -> float:
        call = f"{reference.rpartition(':')[2]}({progress:g})"
        try:
            share = float(function(progress))
        except Exception as error:
            raise RecipeError(
                f"{key}: {call} fails ({type(error).__name__}: {first_line(error)}). It must take "
                "the decay's progress from 0 to 1, and return a number."
            ) from error
        if not (math.isfinite(share) and share >= -1e-12):  # a cosine may round below zero
            raise RecipeError(f"{key}: {call} is {share:g}. It must be finite, and at least 0.")
        return max(share, 0.0)

    for tenths in range(11):
        checked(tenths / 10)
    return checked
