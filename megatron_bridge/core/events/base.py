"""The base of all events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from megatron_bridge.core.names import snake_case

if TYPE_CHECKING:
    from megatron_bridge.core.run import Run

EVENTS: dict[str, type[Event]] = {}
"""Every event defined so far, users' too, by the name of the method that receives it."""


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events. Subclass it, as a frozen dataclass, to define your own.

    A class whose name starts with an underscore is only a base for others.
    """

    run: Run = field(repr=False)
    """The run that it belongs to."""

    handler: ClassVar[str]
    """The name of the method that receives this event."""
    per_step: ClassVar[bool] = False
    """Whether a hook's `every` thins it."""
    closing: ClassVar[bool] = False
    """Whether hooks receive it in reverse order."""

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            cls.handler = f"on_{snake_case(cls.__name__)}"
            EVENTS[cls.handler] = cls
