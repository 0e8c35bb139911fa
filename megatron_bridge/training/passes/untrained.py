"""Warns of an added loss that has no gradient, once in a job."""

import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from megatron_bridge.core.hook import Hook
from megatron_bridge.engine.distributed.world import World

_log = logging.getLogger(__name__)


class AddedLoss(NamedTuple):
    author: str
    name: str

    @classmethod
    def of_hook(cls, hook: str | None, name: str) -> "AddedLoss":
        return cls(f"hook {hook!r}", name)


class UntrainedLosses:
    """A loss is judged at the end of its first step. One gradient on any rank clears it."""

    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks
        self._added: set[AddedLoss] = set()
        self._cleared: set[AddedLoss] = set()
        self._of_layers: dict[str, AddedLoss] = {}

    def note(self, loss: AddedLoss, weight: object) -> None:
        """With a weight of 0, a loss is meant only to be logged."""
        if not (isinstance(weight, int | float) and weight == 0):
            self._added.add(loss)

    def clear(self, loss: AddedLoss) -> None:
        self._cleared.add(loss)

    def loss_of_a_layer(self, name: str) -> AddedLoss:
        """No hook is running while a layer does, so the author is told by the calling code."""
        if name not in self._of_layers:
            author = self._caller()
            self._of_layers[name] = AddedLoss(author or "", name)
            if author is None:  # the MoE's own, which is frozen with its router
                self.clear(self._of_layers[name])
        return self._of_layers[name]

    @property
    def has_suspects(self) -> bool:
        return not self._added <= self._cleared

    def warn(self, world: World) -> None:
        """A collective."""
        suspects = world.union(sorted(self._added - self._cleared))
        trained = world.union(each for each in suspects if each in self._cleared)
        self._cleared.update(suspects)
        for each in suspects:
            if world.ranks.is_main and each not in trained:
                _log.warning(
                    "The loss %r of %s has no gradient, so it is logged but trains nothing. "
                    "Compute it from tensors that are neither detached nor frozen, or give it "
                    "weight=0 if it is only to be logged.",
                    each.name,
                    each.author,
                )

    def _caller(self) -> str | None:
        """The hook or the line that is calling `add_loss`, or None if the trainer is."""
        frame, plumbing = inspect.currentframe(), (f"{__package__}.", "torch.")
        while frame and frame.f_globals.get("__name__", "").startswith(plumbing):
            frame = frame.f_back
        module = frame.f_globals.get("__name__", "") if frame else ""
        if frame is None or module.startswith("megatron_bridge.engine."):
            return None
        code, kinds = frame.f_code, {name: type(hook) for name, hook in self._hooks.items()}
        in_class = [
            name
            for name, kind in kinds.items()
            if any(code.co_qualname.startswith(f"{base.__qualname__}.") for base in kind.__mro__)
        ]
        hooks = in_class or [name for name, kind in kinds.items() if kind.__module__ == module]
        line = f"{Path(code.co_filename).name}, line {frame.f_lineno}"
        return f"hook {' or '.join(map(repr, hooks))} ({line})" if hooks else f"a layer ({line})"
