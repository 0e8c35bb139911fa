"""What stands behind the methods of `ModelBuilt`, which document it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch.nn import Module


class EditableModel(Protocol):
    def freeze(self, pattern: str) -> None: ...

    def freeze_base(self) -> None: ...

    def train(self, pattern: str) -> None: ...

    def patch(
        self,
        patterns: tuple[str, ...],
        build: Callable[[Module], Module],
        seed: int,
        uses_all_parameters: bool,
    ) -> None: ...

    def all_or_nothing(self) -> AbstractContextManager[None]: ...
