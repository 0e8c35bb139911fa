"""Extracts a class's options and their docstrings, for the command line, editors and the manual."""

import ast
import builtins
import collections.abc
import dataclasses
import functools
import inspect
import itertools
import json
import re
import textwrap
from enum import Enum
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from megatron_bridge.config.recipe import MEGATRON, MegatronFolder
from megatron_bridge.config.units import Interval, Steps, parse_seconds
from megatron_bridge.storage.locations import RemotePath

_WORDS: dict[object, str] = {
    Any: "anything",
    NoneType: "null",
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    Interval: "interval",
    Steps: "steps",
    RemotePath: "URL",
    MegatronFolder: f"{MEGATRON}PATH",
    collections.abc.Callable: "file.py:Name",
}
_COUNTABLE = ("integer", "number", "path", "URL", "section", "mapping", "interval", "time")
_PLAIN_TEXT = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)$)[a-z_/][\w./-]*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    type: str
    """In recipe terms, such as `list of text`. For a dataclass, the Python annotation."""
    default: str | None
    """As a recipe would write it, or None if it is required."""
    description: str
    """On one line. Empty if there is none."""
    owner: builtins.type
    """The most derived class that declares the option, to tell inherited options apart."""


def describe_options(kind: type[Any]) -> list[Option]:
    """The public fields of a pydantic model or a dataclass, with the inherited ones first."""
    if issubclass(kind, BaseModel):
        fields = {
            name: (_in_words(field.rebuild_annotation()), _default_of(field), field.description)
            for name, field in kind.model_fields.items()
        }
    else:
        fields = {
            field.name: (_in_python(field.type), _dataclass_default(field), None)
            for field in dataclasses.fields(kind)
            if not field.name.startswith("_")
        }
    docstrings = attribute_docstrings(kind)
    return [
        Option(
            name=name,
            type=words,
            default=default,
            description=" ".join((stated or docstrings.get(name, "")).split()),
            owner=next((c for c in kind.__mro__ if name in inspect.get_annotations(c)), kind),
        )
        for name, (words, default, stated) in fields.items()
    ]


def summary(documented: object) -> str:
    """The first paragraph of the object's docstring, on one line."""
    return " ".join(inspect.cleandoc(documented.__doc__ or "").partition("\n\n")[0].split())


def attribute_docstrings(kind: type) -> dict[str, str]:
    """The docstring under each attribute of a class and its bases, where source is available.

    pydantic can collect these too, but only by reading every hook's source at every import.
    """
    found = {}
    for base in reversed(kind.__mro__):
        for statement, following in itertools.pairwise(_body_of(base)):
            match statement, following:
                case (
                    ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]),
                    ast.Expr(ast.Constant(str(text))),
                ):
                    found[name] = inspect.cleandoc(text)
    return found


def as_written(value: object) -> str:
    """A value as one line of YAML."""
    match value:
        case Interval(amount, "steps"):
            return str(amount)
        case Enum():
            return as_written(value.value)
        case float() if value.is_integer() and abs(value) < 1e15:
            return str(int(value))
        case float():
            return re.sub(r"e([+-])0", r"e\1", repr(value))
        case None | int():
            return json.dumps(value)
        case BaseModel():
            return as_written({k: v for k, v in value if k in value.model_fields_set})
        case collections.abc.Mapping():
            pairs = (f"{as_written(key)}: {as_written(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(map(as_written, value))}]"
    text = getattr(value, "__qualname__", None) or str(value)
    return text if _PLAIN_TEXT.fullmatch(text) else json.dumps(text, ensure_ascii=False)


@functools.cache
def _body_of(kind: type) -> list[ast.stmt]:
    if kind is BaseModel:
        return []
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    except (OSError, TypeError, SyntaxError):  # made at a prompt, by `type()` or in C
        return []
    return definition.body if isinstance(definition, ast.ClassDef) else []


def _default_of(field: FieldInfo) -> str | None:
    if field.is_required():
        return None
    if field.default_factory_takes_validated_data:
        return "(from the other options)"
    return as_written(field.get_default(call_default_factory=True))


def _dataclass_default(field: dataclasses.Field[Any]) -> str | None:
    if field.default_factory is not dataclasses.MISSING:
        return as_written(field.default_factory())
    return None if field.default is dataclasses.MISSING else as_written(field.default)


def _in_python(annotation: object) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(\w+\.)+", "", text)


def _in_words(annotation: Any) -> str:
    *others, last = dict.fromkeys(_choices(annotation))
    return f"{', '.join(others)} or {last}" if others else last


def _choices(annotation: Any) -> list[str]:
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Annotated:
        is_time = any(getattr(mark, "func", None) is parse_seconds for mark in parts[1:])
        return ["time"] if is_time else _choices(parts[0])
    if kind in (Union, UnionType):
        return [choice for part in parts for choice in _choices(part)]
    if kind is Literal:
        return list(map(as_written, parts))
    if kind in _WORDS:
        return _WORDS[kind].split(" or ")
    if not isinstance(kind, type):
        return [_in_python(annotation)]
    if issubclass(kind, Enum):
        return list(map(as_written, kind))
    if issubclass(kind, PurePath):
        return ["path"]
    if issubclass(kind, BaseModel):
        return ["section"]
    if issubclass(kind, collections.abc.Mapping):
        return ["mapping"]
    if issubclass(kind, collections.abc.Collection):
        items = list(dict.fromkeys(c for part in parts if part is not ... for c in _choices(part)))
        items = [f"{item}s" if item in _COUNTABLE else item for item in items]
        return [f"list of {' or '.join(items)}" if items else "list"]
    return [kind.__name__]
