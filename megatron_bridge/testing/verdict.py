"""What `verify` returns."""

from dataclasses import dataclass
from typing import Literal

Place = Literal["data", "loss", "gradients", "weights", "state", "metrics", "hang", "error"]

_HEADINGS: dict[Place, str] = {
    "data": "The data differs",
    "loss": "The loss differs",
    "gradients": "The gradients differ",
    "weights": "The weights differ",
    "state": "A hook's state differs",
    "metrics": "The metrics differ",
    "hang": "The run hangs",
    "error": "The run fails",
}


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first difference between a trial and its reference run."""

    place: Place
    step: int | None
    """None if a run failed before training began."""
    detail: str
    """The values that differ, or the error message."""
    trial: str = ""
    hook: str | None = None
    """The name of the hook that causes it, if one does."""
    advice: str = ""

    def __str__(self) -> str:
        when = f" at step {self.step}" if self.step else ""
        cause = f"The cause is the hook {self.hook!r}." if self.hook else ""
        lines = f"{_HEADINGS[self.place]}{when} ({self.trial}).", self.detail, cause, self.advice
        return "\n".join(line for line in lines if line)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    trials: tuple[str, ...]
    """The names of the trials that passed."""
    notes: tuple[str, ...]
    """What was changed so that the recipe could run here, and what was not checked."""
    difference: Difference | None

    @property
    def passed(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        notes = "".join(f"note: {note}\n" for note in self.notes)
        ending = str(self.difference or f"Passed: no difference in {len(self.trials)} trials.")
        return f"{notes}\n{ending}" if notes else ending
