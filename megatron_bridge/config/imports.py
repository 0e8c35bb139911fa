"""Finding the code that a recipe names: `my_hooks.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from megatron_bridge.config.values import anchor
from megatron_bridge.errors import InputError, suggest


def absolute_reference(reference: str) -> str:
    """The reference in a form that means the same from any folder."""
    place, _, name = reference.rpartition(":")
    return f"{anchor(place, reference)}:{name}" if place.endswith(".py") else str(reference)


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
    # Named by path and content: two hooks of one file share its events, and an edit is picked up.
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
