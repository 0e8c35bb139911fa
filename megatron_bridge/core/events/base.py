"""The base of all events."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from megatron_bridge.core.names import snake_case

if TYPE_CHECKING:
    from megatron_bridge.core.run import Run

EVENTS: dict[str, type[Event]] = {}
"""Every event class defined so far, including users', by the name of its handler method."""


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base of all events. Subclass it, as a frozen dataclass, to define your own.

    A subclass whose name starts with an underscore is only a base for others, and has no handler.
    """

    run: Run = field(repr=False)
    """The run that emitted the event."""

    handler: ClassVar[str]
    """The name of the method that receives this event."""
    per_step: ClassVar[bool] = False
    """Whether a hook with `every` receives this event only in the steps that `every` selects."""
    closing: ClassVar[bool] = False
    """Whether hooks receive this event in reverse order."""

    def __init_subclass__(cls) -> None:
        if not cls.__name__.startswith("_"):
            cls.handler = f"on_{snake_case(cls.__name__)}"
            EVENTS[cls.handler] = cls
