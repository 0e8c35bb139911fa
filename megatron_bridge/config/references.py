"""References to code in a recipe: `my_hooks.py:Name` or `package.module:Name`.

Imports a reference, and writes a Python object as a reference plus JSON options, without pickle.
"""

import hashlib
import importlib
import importlib.util
import json
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, PlainValidator, ValidationError

from megatron_bridge.config.options import anchor
from megatron_bridge.errors import InputError, suggest


def absolute_reference(reference: str) -> str:
    """The reference with its file's path made absolute."""
    place, _, name = reference.rpartition(":")
    return f"{anchor(place, reference)}:{name}" if place.endswith(".py") else str(reference)


def as_reference(written: object) -> object:
    """The absolute reference of some text, a class or a function. Other values stay as they are."""
    if isinstance(written, str):
        return absolute_reference(written)
    return reference_of(written) if callable(written) else written


def import_reference(reference: str) -> object:
    place, _, name = absolute_reference(reference).rpartition(":")
    if not place or not name:
        raise InputError(f"expected file.py:Name or package.module:Name, not {reference!r}.")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(
            f"there is no file {place}. A path in a recipe is relative to that recipe."
        )
    try:
        module = (
            _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == place]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"cannot import {place}{line}: {type(error).__name__}: {error}") from None
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise InputError(f"{place} has no {name}. {suggest(name, public)}")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    # Cached by path and content, so hooks of one file share its events and an edited file reloads.
    source = path.read_bytes()
    digest = hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    name = f"{path.stem}_{digest}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # like a script, it may import its neighbours
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def reference_of(code: Any) -> str:
    """The `file.py:Name` or `package.module:Name` under which any process finds this code."""
    if not isinstance(code, type | FunctionType | BuiltinFunctionType):
        raise InputError(
            f"{code!r:.60} is an object with state, which has no name to import. "
            "Give a function or a class, and its settings as options."
        )
    name, module = code.__qualname__, sys.modules.get(code.__module__)
    if code.__name__ == "<lambda>":
        raise InputError("a lambda has no name to import. Define it with `def`, in a file.")
    if id(getattr(module, code.__name__, None)) != id(code):
        where = "inside a function" if "<locals>" in name else "elsewhere, or has been replaced"
        raise InputError(
            f"{name} is defined {where}, so it cannot be imported. Move it to the top of a file."
        )
    file, package = getattr(module, "__file__", None), getattr(module, "__package__", None)
    is_main = code.__module__ in ("__main__", "__mp_main__")
    if is_main and not (file and Path(file).is_file()):
        raise InputError(f"{name} is defined in a notebook or a prompt. Move it to a file.")
    if is_main and file and not _has_main_guard(file):
        raise InputError(
            f"{name} is defined in {file}, which would run again if it were imported. Move it to "
            'another file, or put the script\'s work under `if __name__ == "__main__":`.'
        )
    if file and file.endswith(".py") and (is_main or not package):
        return f"{Path(file).absolute()}:{code.__name__}"
    return f"{_public_home(code)}:{code.__name__}"


def _has_main_guard(file: str) -> bool:
    lines = Path(file).read_text(errors="replace").splitlines()
    return any(line.startswith("if ") and "__main__" in line for line in lines)


def _public_home(code: Any) -> str:
    """The outermost package that exports `code`, since inner modules may be renamed."""
    parts = code.__module__.split(".")
    homes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next(h for h in homes if getattr(sys.modules.get(h), code.__name__, None) is code)


def _read_code(written: object) -> Callable[..., Any]:
    code = import_reference(written) if isinstance(written, str) else written
    if not callable(code):
        raise ValueError(f"expected a function or a class, or file.py:Name, not {written!r}")
    return code


Code = Annotated[
    Callable[..., Any],
    PlainValidator(_read_code, json_schema_input_type=str),
    PlainSerializer(reference_of, when_used="json"),
]
"""An option that is a function or a class. In a recipe it is `file.py:Name`."""


def options_of(configured: BaseModel) -> dict[str, Any]:
    """The options that were set, as JSON values from which the class rebuilds an equal object."""
    kind = type(configured)
    options = {}
    for key in kind.model_fields:
        if key in configured.model_fields_set:
            try:
                options[key] = _as_json(configured, key)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None
    try:
        rebuilt = kind(**options)
    except (InputError, ValidationError, TypeError) as error:
        raise InputError(f"its options cannot be read back ({error}).") from None
    for key, value in options.items():
        before, after = getattr(configured, key), getattr(rebuilt, key)
        if _as_json(rebuilt, key) != value or _type_names(after) != _type_names(before):
            raise InputError(
                f"{key}: {before!r:.60} would come back as {after!r:.60}. "
                "Give the option a type that JSON can hold."
            )
    return options


def _as_json(configured: BaseModel, key: str) -> Any:
    value = getattr(configured, key)
    _check_serialisable(value)
    try:
        plain = configured.model_dump(
            mode="json", include={key}, exclude_unset=True, warnings=False
        )
        return json.loads(json.dumps(plain[key]))
    except (ValueError, TypeError):
        advice = "Give numbers, text, lists and mappings, and declare a function as `Code`."
        raise InputError(f"{value!r:.60} cannot be written in a recipe. {advice}") from None


def _check_serialisable(value: Any) -> None:
    """Reject what JSON cannot hold, since pydantic's own error would hide the reason."""
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"JSON cannot hold {value}. Give a finite number.")
    if callable(value) and not isinstance(value, BaseModel):
        reference_of(value)
    for part in _parts(value):
        _check_serialisable(part)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, BaseModel):
        return list(vars(value).values())
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return list(value) if isinstance(value, list | tuple) else []


def _type_names(value: Any) -> Any:
    """The nested type names of a value. Names, because a re-imported file has new classes."""
    kind = "str" if isinstance(value, str) and not isinstance(value, Enum) else type(value).__name__
    return kind.replace("tuple", "list"), [_type_names(part) for part in _parts(value)]
