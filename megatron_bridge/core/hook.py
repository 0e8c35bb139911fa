"""The base class of hooks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

from megatron_bridge.config.options import PythonOptions
from megatron_bridge.config.units import Interval
from megatron_bridge.core import events
from megatron_bridge.core.events import Event, ModuleOutput
from megatron_bridge.core.events.base import EVENTS
from megatron_bridge.errors import RecipeError, suggest

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    from megatron_bridge.config.recipe import Recipe
else:
    ModelMetaclass = type(BaseModel)

ONE_OR_MANY = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
Names = Annotated[tuple[str, ...], ONE_OR_MANY]


class _HookType(ModelMetaclass):
    """Lets a subclass change a default by `every = 10`, without repeating the option's type."""

    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any
    ) -> Any:
        for base in bases:
            for key, option in getattr(base, "model_fields", {}).items():
                if key in namespace and "__annotate_func__" not in namespace:
                    annotations = namespace.setdefault("__annotations__", {})
                    annotations.setdefault(key, option.rebuild_annotation())
        return super().__new__(cls, name, bases, namespace, **options)


class Hook(PythonOptions, metaclass=_HookType):
    """The base class of hooks (callbacks). A hook subscribes to an event by defining `on_<event>`.

    Typed fields are the hook's options, in Python and in the recipe. Attributes that start with an
    underscore are its working state.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())

    every: Interval | None = None
    """Receive per-step events only once per interval, in the step that completes it: `100` (steps),
    `"50k samples"`, `"1B tokens"`, `"2 epochs"` or `"30 min"`."""
    after: Names = ()
    """Names of hooks that must run before this one."""
    before: Names = ()
    """Names of hooks that must run after this one."""
    modules: Names = ()
    """Glob patterns for the names of the modules whose `ModuleOutput` this hook receives."""

    needs_every_step: ClassVar[bool] = False
    """Set it to true in a hook that must not miss a step. `every` is then refused."""

    rewinds: ClassVar[bool] = True
    """Whether a rollback also restores this hook's state from the checkpoint."""

    def __init__(self, /, **options: Any) -> None:
        problems = list(_handler_problems(type(self)))
        try:
            super().__init__(**options)
        except RecipeError as error:
            raise RecipeError(*error.problems, *problems) from None
        if self.every is not None and self.needs_every_step:
            problems.append(f"every: {type(self).__name__} must see every step. Remove `every`.")
        if hasattr(self, ModuleOutput.handler) and not self.modules:
            problems.append('modules: on_module_output needs a pattern, such as "*.mlp".')
        kind = type(self)
        if kind.state_dict is not Hook.state_dict and kind.load_state_dict is Hook.load_state_dict:
            problems.append(f"state_dict: {kind.__name__} also needs load_state_dict, to resume.")
        if problems:
            raise RecipeError(*problems)

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        """The reasons why this hook cannot work with `recipe`, reported before any rank starts."""
        return ()

    def wants_output_of(self, name: str) -> bool:
        """Filter the modules that `modules` matches. It is called before the first step."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """The state to save in checkpoints, as JSON values and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""

    if not TYPE_CHECKING:  # a visible __setattr__ would hide misspelt attributes from mypy

        def __setattr__(self, name: str, value: Any) -> None:
            kind = type(self)
            if not (name.startswith("_") or name in kind.model_fields or hasattr(kind, name)):
                raise AttributeError(
                    f"{name} is not an option of {kind.__name__}. Keep working state under a "
                    f"leading underscore (self._{name}), or declare `{name}: type` in the class."
                )
            super().__setattr__(name, value)


def handlers(hook: Hook) -> dict[str, Callable[[Any], None]]:
    """The hook's `on_<event>` methods, by name."""
    return {name: getattr(hook, name) for name in _handler_names(type(hook))}


def events_of(kind: type[Hook]) -> list[type[Event]]:
    """The events that a hook class subscribes to, in the order of a run."""
    names = _handler_names(kind)
    order = {name: place for place, name in enumerate(events.__all__)}
    found = [event for handler, event in EVENTS.items() if handler in names]
    return sorted(found, key=lambda event: order.get(event.__name__, len(order)))


def _handler_names(kind: type[Hook]) -> list[str]:
    return [name for name in dir(kind) if name.startswith("on_") and callable(getattr(kind, name))]


def _handler_problems(kind: type[Hook]) -> Iterable[str]:
    for name in _handler_names(kind):
        method = getattr(kind, name)
        subject = f"{name}: this method of {kind.__name__}"
        if name not in EVENTS:
            yield f"{subject} matches no event. {suggest(name, sorted(EVENTS))}"
        elif inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            yield f"{subject} would never run. Make it a plain one, without `async` or `yield`."
        elif inspect.isfunction(inspect.getattr_static(kind, name)) and not _takes_an_event(method):
            yield f"{subject} must take the event: def {name}(self, event)."
    for handler in sorted(EVENTS):
        name = handler.removeprefix("on_")
        method = getattr(kind, name, None)
        arguments = list(inspect.signature(method).parameters) if inspect.isfunction(method) else []
        if arguments[1:] in (["event"], ["e"]) and not hasattr(kind, handler):
            yield f"{name}: nothing calls this method of {kind.__name__}. Name it {handler}."


def _takes_an_event(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind("self", "event")
    except TypeError:
        return False
    return True
