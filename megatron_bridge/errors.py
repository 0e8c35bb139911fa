"""Errors that the user can mend. The command prints them without a traceback."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message says what to change."""


class RecipeError(InputError):
    """Everything that is wrong with a recipe, one problem a line."""

    problems: tuple[str, ...]
    """Each starts with its key, if it has one."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = "".join(f"\n  - {problem}" for problem in self.problems)
        return f"the recipe has {len(self.problems)} problems:{lines}"


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The choice that `word` most likely misspells, if any is near."""
    by_spelling = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists some of them."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"Did you mean {match}?"
    more = ", ..." if len(choices) > 16 else "."
    return f"Choose from {', '.join(choices[:16])}{more}"


def first_line(error: BaseException) -> str:
    """What a library's error says, without the details below, to quote in a message."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def some_of(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse(problems: list[str]) -> None:
    """For a pydantic validator, which reports each line under the key that it checks."""
    if problems:
        raise ValueError("\n".join(problems))
