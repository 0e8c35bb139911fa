"""`Options`, the pydantic base class of sections, hooks and loss terms.

It resolves relative paths, and turns validation errors into messages that say what to change.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import ErrorDetails

from megatron_bridge.errors import RecipeError, closest, suggest
from megatron_bridge.storage.urls import refuse_urls

_MOST_PROBLEMS = 100


class Located(str):
    """A string from a recipe, with the folder that it is relative to if it is a path."""

    folder: Path


def locate(text: str, folder: Path) -> Located:
    located = Located(text)
    located.folder = folder
    return located


def anchor(path: str | Path, written: object) -> Path:
    """Make `path` absolute, relative to the folder of the recipe that contained `written`."""
    refuse_urls(path, error=RecipeError)
    folder = written.folder if isinstance(written, Located) else Path.cwd()
    return Path(os.path.normpath(folder / os.path.expanduser(path)))


def hub_id_or_path(written: str | Path) -> str:
    """A name such as `org/model` is a Hub id, unless a file or folder of that name exists."""
    path = anchor(written, written)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(written)) and not path.exists()
    return str(written if is_hub_id else path)


@dataclass(frozen=True)
class Unresolved:
    """A placeholder for `???` or a broken `${}`, so that validation reports it with the rest."""

    why: str


class Options(BaseModel):
    """Typed options. Unknown ones are refused, and paths become absolute."""

    model_config = ConfigDict(extra="forbid", validate_default=True, defer_build=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read_as_written(cls, written: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        value = validate(written)
        if isinstance(written, bool) and type(value) in (int, float):
            raise ValueError(f"expected a number, not {str(written).lower()}")
        _refuse_url_paths(value)
        return _anchor_paths(value, written)


class PythonOptions(Options):
    """Options that users construct in Python. Invalid ones raise `RecipeError`, as in a recipe."""

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise RecipeError(*explain(error, type(self))) from None


def _refuse_url_paths(value: Any) -> None:
    """Also in the collections whose paths `_anchor_paths` cannot match with what was written."""
    if isinstance(value, Path):
        refuse_urls(value)
    elif type(value) in (list, tuple, set, frozenset, dict):
        for item in value.items() if isinstance(value, dict) else value:
            _refuse_url_paths(item)


def _anchor_paths(value: Any, written: Any) -> Any:
    if isinstance(value, Path):
        if written == "":
            raise ValueError("expected a path, not an empty string")
        return anchor(value, written)
    if type(value) in (list, tuple) and type(written) in (list, tuple):
        if len(value) == len(written):
            return type(value)(map(_anchor_paths, value, written))
    elif type(value) is dict and type(written) is dict:
        return {key: _anchor_paths(item, written.get(key)) for key, item in value.items()}
    return value


def explain(error: ValidationError, schema: type[BaseModel], prefix: str = "") -> list[str]:
    """One message for each validation error, starting with its dotted key."""
    lines = []
    for details in error.errors(include_url=False)[:_MOST_PROBLEMS]:
        key = ".".join(part for part in (prefix, *map(str, details["loc"])) if part)
        # A section's validator may report several problems, one per line.
        for text in _explain_one(details, schema).splitlines():
            lines.append(f"{key}: {text}" if key else text)
    if error.error_count() > _MOST_PROBLEMS:
        lines.append(f"{error.error_count() - _MOST_PROBLEMS:,} more problems are not shown.")
    return lines


def _explain_one(details: ErrorDetails, schema: type[BaseModel]) -> str:
    given, kind = details["input"], details["type"]
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key. {_suggest_key(schema, details['loc'])}"
    if isinstance(given, Unresolved):
        return given.why
    if kind == "missing":
        return "is required. Give it a value."
    if kind == "value_error":
        text = str(details["ctx"]["error"])
        return text if text.endswith((".", "?")) else f"{text}."
    if kind in ("model_type", "dict_type"):
        return f"expected keys with values, not {given!r:.200}."
    if kind == "path_type":
        return f"expected a path, not {given!r:.200}."
    expected = details["msg"].replace("Input should be", "expected").split(", unable to")[0]
    return f"{expected}, not {given!r:.200}."


def _suggest_key(schema: type[BaseModel], location: tuple[int | str, ...]) -> str:
    *parents, word = map(str, location)
    section = schema
    for parent in parents:
        if parent in section.model_fields:
            section = _section_in(section.model_fields[parent].annotation) or section
    elsewhere = {key.rpartition(".")[2]: key for key in _all_keys(schema)}
    if word in elsewhere:
        return f"Did you mean {elsewhere[word]}?"
    if not closest(word, section.model_fields) and (match := closest(word, elsewhere)):
        return f"Did you mean {elsewhere[match]}?"
    return suggest(word, section.model_fields)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        if section := _section_in(argument):
            return section
    return None


def _all_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if section := _section_in(field.annotation):
            yield from _all_keys(section, f"{prefix}{name}.")
        yield prefix + name


def unwritable_problems(value: object, key: str) -> Iterator[str]:
    """Report `???`, broken `${}` and Python objects in a value that has no schema yet."""
    if isinstance(value, Unresolved):
        yield f"{key}: {value.why}"
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in items:
            yield from unwritable_problems(item, f"{key}.{name}")
    elif not isinstance(value, str | int | float | Path | None):
        yield (
            f"{key}: a recipe cannot hold {value!r:.60}. Give numbers, text, lists and mappings, "
            "with code as file.py:Name; or give the whole hook or term as an object."
        )
