"""Fine-tuning: freeze parameters, and replace or add modules."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from megatron_bridge.config.references import Code
from megatron_bridge.config.sections.base import Section, keys_given
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.names import unmatched
from megatron_bridge.errors import InputError, RecipeError, refuse

if TYPE_CHECKING:
    from torch.nn import Module


class Patch(Section):
    """Replaces a module by `build(module, **options)`, or adds that as the module's child."""

    replace: str | None = None
    """A glob of modules. Each is replaced by the module that `build` returns."""
    add: str | None = None
    """A glob of modules, a dot and a new name: `*.mlp.adapter`. The module that `build` returns
    becomes a child of each match. `build` must arrange for it to be called, as by a forward hook.
    """
    build: Code
    """A function or class, called as `build(module, **options)` with each matching module."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `build`."""

    @model_validator(mode="after")
    def _can_be_applied(self) -> Self:
        problems = []
        if len(keys_given(self, "replace", "add")) != 1:
            problems.append("give exactly one of `replace` and `add`.")
        elif self.add is not None and not (self._pattern and self._child.isidentifier()):
            problems.append(
                "`add` takes the modules to join, a dot and the new module's name, as in "
                f"'*.mlp.adapter', not {self.add!r}."
            )
        try:
            inspect.signature(self.build).bind("module", **self.options)
        except TypeError as error:
            problems.append(f"`build` is called as build(module, **options), and fails: {error}.")
        except ValueError:
            pass  # compiled code may have no signature
        refuse(problems)
        return self

    @property
    def _pattern(self) -> str:
        """The glob of the modules that are passed to `build`."""
        return (self.add or "").rpartition(".")[0] if self.replace is None else self.replace

    @property
    def _child(self) -> str:
        return (self.add or "").rpartition(".")[2]

    def _apply(self, module: Module) -> Module:
        import torch

        if self._child and hasattr(module, self._child):
            raise InputError(f"it has a `{self._child}` already. Use `replace`, or another name.")
        built = self.build(module, **self.options)
        if not isinstance(built, torch.nn.Module):
            raise InputError(f"`build` must return a module, not {built!r}.")
        if not self._child:
            return built
        if any(each is module for each in built.modules()):
            raise InputError(
                f"the new `{self._child}` holds the module that it joins. "
                "To wrap it, use `replace`."
            )
        module.add_module(self._child, built)
        return module


class FineTune(Hook):
    """Freeze parameters, and replace or add modules.

    It applies `patches` in order, then `freeze` and `train`. A pattern can match the names that
    earlier patches created. If anything fails, all patches are undone.
    """

    freeze: Names = ()
    """Globs of the parameters to freeze."""
    train: Names = ()
    """Globs of the parameters to train even if frozen. Without `freeze`, all others are frozen."""
    patches: tuple[Patch, ...] = ()
    """Changes to the model's modules, each with `replace` or `add`, `build` and `options`."""

    def on_model_built(self, event: events.ModelBuilt) -> None:
        with event.all_or_nothing():
            problems = []
            for index, patch in enumerate(self.patches):
                try:
                    event.patch(patch._pattern, patch._apply)
                except InputError as error:
                    problems.append(f"patches.{index}: {error}")
            names = event.run.parameter_shapes
            for key, patterns in ("freeze", self.freeze), ("train", self.train):
                problems += [f"{key}: {each}" for each in unmatched(patterns, names, "parameter")]
            if problems:
                raise RecipeError(*problems)
        if self.train and not self.freeze:
            event.freeze("*")
        for pattern in self.freeze:
            event.freeze(pattern)
        for pattern in self.train:
            event.train(pattern)
