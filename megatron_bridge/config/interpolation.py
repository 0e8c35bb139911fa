"""Fills in `${}` and finds `???`, within the limits.

OmegaConf evaluates a reference anew at each use, and cannot be stopped when the result grows. So
each string is evaluated once here, and each use of a value is counted. `${key}` is looked up
directly. OmegaConf evaluates the rest of its syntax, and calls back for any value that it needs.
"""

import re
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_bridge import limits
from megatron_bridge.config.options import Unresolved
from megatron_bridge.config.secret_references import escape, unescape
from megatron_bridge.errors import RecipeError, first_line

Keys = tuple[Any, ...]

_SIMPLE = re.compile(r"(\$\{(?:\.*\w[\w-]*(?:\.\w[\w-]*)*|oc\.env:[^${}'\"\[\]\\]+)\})")
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")  # an odd number of backslashes escapes it
_CALLBACK = "megatron_bridge.value"
_LONG_TEXT = 1000
_asking: ContextVar["Interpolator"] = ContextVar("asking")


class _Failure(Exception):
    """Why a string cannot be filled in."""


class Interpolator:
    """Resolves the strings of one recipe. `values` holds plain strings, lists and dicts."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._results: dict[Keys, tuple[Any, int]] = {}
        """Each string's value or `_Failure`, and the length of the chain of references it took."""
        self._pending: dict[Keys, int] = {}
        """The strings being evaluated, outermost first, and the longest chain below each."""
        self._broken: dict[Keys, str] = {}
        """Why a section cannot be filled in, so that it is not walked again."""
        self._environment: dict[str, Any] = {}
        self._placeholders: list[Keys] = []
        self._copied = limits.NestedSize()
        self._parsed = 0
        self._wrapped = limits.NestedSize()
        """What OmegaConf has put in nodes of its own, which is slow."""
        self._interruption: Exception | None = None
        """An error on its way through OmegaConf, which would wrap or swallow it."""
        self._fill_all(values, ())  # so that a limit is met before the caller copies any result

    def fill(self, text: str, keys: Keys) -> Any:
        """The plain value of `text`, which was written at `keys`, or else an `Unresolved`."""
        if text == "???":
            return Unresolved(f"needs a value. Add {_dotted(keys)}=... to the command.")
        try:
            return self._expand(text, keys)
        except _Failure as failure:
            return Unresolved(f"cannot fill in {text:.200}: {failure}.")

    def _fill_all(self, written: Any, keys: Keys) -> None:
        if _is_nested(written):
            for key in written if isinstance(written, dict) else range(len(written)):
                self._fill_all(written[key], (*keys, key))
        elif _is_special(written):
            self.fill(written, keys)

    def _expand(self, written: Any, keys: Keys) -> Any:
        if isinstance(written, dict):
            return {key: self._expand(item, (*keys, key)) for key, item in written.items()}
        if isinstance(written, list):
            return [self._expand(item, (*keys, index)) for index, item in enumerate(written)]
        if written == "???":
            raise _Failure(f"{_dotted(keys)} needs a value")
        if not _is_special(written):
            return written
        if keys in self._pending:
            raise _Failure(f"{_dotted(keys)} refers to itself")
        if keys not in self._results:
            limits.REFERENCES.check(len(self._pending) + 1, _dotted(next(iter(self._pending), ())))
            self._pending[keys] = 0
            try:
                value = self._evaluate(str(written), keys)
            except _Failure as failure:
                value = failure
            self._results[keys] = value, self._pending.pop(keys) + 1
        value, chain = self._results[keys]
        limits.REFERENCES.check(chain, _dotted(keys))
        if user := next(reversed(self._pending), None):
            self._pending[user] = max(self._pending[user], chain)
        if isinstance(value, _Failure):
            raise _Failure(str(value))
        return value

    def _evaluate(self, text: str, keys: Keys) -> Any:
        if "${" not in text:
            return text[1:]  # an escaped `???`
        if all(len(backslashes) % 2 for backslashes in _OPENING.findall(text)):
            return unescape(text)
        pieces = _SIMPLE.split(text)
        # A backslash is special only just before a `${`.
        is_escaped = any(each.endswith("\\") for each in pieces[:-1:2])
        if is_escaped or any("${" in each for each in pieces[::2]):
            return self._counted(self._by_omegaconf(text, keys))
        for index in range(1, len(pieces), 2):
            piece = pieces[index]
            value = self._variable(piece) if ":" in piece else self._look_up(piece[2:-1], keys)
            if piece == text:
                return self._counted(value)
            self._counted([value])  # in a list, since even an empty value takes time
            pieces[index] = str(value)
        return "".join(pieces)

    def _counted(self, value: Any) -> Any:
        self._copied.add(value, self._current)
        return value

    def _count_wrapped(self, value: Any) -> None:
        self._wrapped.add([value])
        limits.EXPRESSION_VALUES.check(self._wrapped.values, _dotted(self._current))

    @property
    def _current(self) -> Keys:
        return next(reversed(self._pending))

    def _look_up(self, reference: str, keys: Keys) -> Any:
        names = reference.lstrip(".")
        dots = len(reference) - len(names)
        missing = _Failure(f"Interpolation key '{reference:.200}' not found")
        if dots > len(keys):
            raise missing
        place = keys[:-dots] if dots else ()
        node, is_filled = _at(self._values, place), False
        for name in names.split("."):
            if isinstance(node, str) and not is_filled:
                node, is_filled = self._expand(node, place), True
            key = _key_in(node, name)
            if key is None:
                raise missing
            node, place = node[key], (*place, key)
        if is_filled:
            return node
        if place not in self._broken:
            try:
                return self._expand(node, place)
            except _Failure as failure:
                self._broken[place] = str(failure)
        raise _Failure(self._broken[place])

    def _variable(self, expression: str) -> Any:
        if expression not in self._environment:
            self._environment[expression] = self._ask({"value": None}, "value", expression)
        return self._environment[expression]

    def _by_omegaconf(self, text: str, keys: Keys) -> Any:
        parent = _at(self._config, keys[:-1])
        try:
            return self._ask(parent, keys[-1], text)
        finally:
            parent[keys[-1]] = self._with_placeholders(text, keys)

    def _ask(self, parent: Any, key: Any, text: str) -> Any:
        """What OmegaConf makes of `text` as the value of `parent[key]`."""
        self._parsed += len(text)
        limits.EXPRESSION.check(len(text), _dotted(self._current))
        limits.EXPRESSIONS.check(self._parsed, _dotted(self._current))
        token = _asking.set(self)
        try:
            parent = OmegaConf.create(parent) if isinstance(parent, dict) else parent
            parent[key] = text
            value = parent[key]
            if OmegaConf.is_config(value):
                self._count_wrapped(OmegaConf.to_container(value))
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return value
        except (OmegaConfBaseException, RecursionError) as error:
            interruption, self._interruption = self._interruption, None
            raise interruption or _Failure(f"{first_line(error):.200}") from None
        finally:
            _asking.reset(token)

    @cached_property
    def _config(self) -> DictConfig:
        if not OmegaConf.has_resolver(_CALLBACK):
            OmegaConf.register_resolver(_CALLBACK, lambda number: _asking.get()._answer(number))
        try:
            values: dict[str, Any] = self._with_placeholders(self._values, ())
            return OmegaConf.create(values, flags={"allow_objects": True})
        except OmegaConfBaseException as error:
            raise RecipeError(f"{error.full_key}: {first_line(error)}.") from None

    def _with_placeholders(self, written: Any, keys: Keys) -> Any:
        """Replace each string that may be large with a call to `_answer`."""
        if isinstance(written, dict):
            return {k: self._with_placeholders(item, (*keys, k)) for k, item in written.items()}
        if isinstance(written, list):
            return [self._with_placeholders(item, (*keys, i)) for i, item in enumerate(written)]
        if isinstance(written, str) and ("${" in written or len(written) > _LONG_TEXT):
            self._placeholders.append(keys)
            return f"${{{_CALLBACK}:{len(self._placeholders) - 1}}}"
        return written

    def _answer(self, number: int) -> Any:
        keys = self._placeholders[number]
        try:
            value = self._counted(self._expand(_at(self._values, keys), keys))
            self._count_wrapped(value)
        except (_Failure, RecipeError) as error:
            self._interruption = error
            raise
        if _is_nested(value):  # so that a reference can continue into it
            return OmegaConf.create(_escaped(value), flags={"allow_objects": True})
        return value


def _is_special(written: object) -> bool:
    """Whether it has a `${}`, or is a `???` that backslashes escape."""
    return isinstance(written, str) and ("${" in written or written.lstrip("\\") == "???")


def _is_nested(value: object) -> bool:
    return isinstance(value, dict | list)


def _at(node: Any, keys: Keys) -> Any:
    for key in keys:
        node = node[key]
    return node


def _key_in(node: object, name: str) -> str | int | None:
    number = int(name) if name.isdecimal() and len(name) <= limits.DIGITS.most else None
    if isinstance(node, dict):
        return next((key for key in (name, number) if key in node), None)
    return number if isinstance(node, list) and number is not None and number < len(node) else None


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return escape(value) if isinstance(value, str) else value


def _dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
