"""Keeps a secret in a recipe's options as its `${oc.env:NAME}`, so that no value is stored.

Only the options of hooks, loss terms and custom models can be secrets. The other keys name data,
folders and sizes, which a reader of the run needs.
"""

import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_bridge.config.options import Unresolved
from megatron_bridge.config.secrets import (
    is_secret_name,
    mask_from_now_on,
    public_settings,
    without_secrets,
)

Place = tuple[str, ...]
"""The keys and list positions that lead to a value."""

_OPTIONS: tuple[Place, ...] = (("hooks",), ("loss", "terms"), ("model", "options"))
_VARIABLE = re.compile(r"""oc\.env\s*:\s*['"]?(\w+)""")
_COMPUTED_NAME = re.compile(r"""oc\.env\s*:[\s'"\w]*\$\{""")
_BRACE = re.compile(r"(?<!\\)(\\*)\$\{|[{}]")


@dataclass(frozen=True)
class Secret:
    value: Any = field(repr=False)
    reference: str
    """The text that gives the value, with everything but the secret variables filled in."""

    def __post_init__(self) -> None:
        for name in _VARIABLE.findall(self.reference):
            mask_from_now_on(os.environ.get(name, ""), f"${{oc.env:{name}}}")
        if isinstance(self.value, str):
            mask_from_now_on(self.value, self.reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (self.value, self.reference)  # so that each rank masks it too


def with_secrets_marked(
    written: dict[str, Any], resolved: dict[str, Any], resolve: Callable[[Any], Any]
) -> dict[str, Any]:
    """`resolved`, with a `Secret` for each option that depends on a secret variable.

    The recipe is resolved again with markers in place of the variables. That shows where each one
    ends up, through any chain of interpolations.
    """
    texts = {place: text for place, text in leaves(written) if isinstance(text, str)}
    lookups = {each: f"env{uuid.uuid4().hex}" for text in texts.values() for each in _lookups(text)}
    if not lookups or not any("${" in str(value) for _, value in options(written)):
        return resolved

    def marked(markers: Mapping[str, str]) -> Any:
        changes = {place: _substitute(text, markers) for place, text in texts.items()}
        return resolve(replaced(written, changes))

    markers = _secret_markers(lookups, marked(lookups))
    if _has_secret_value(resolved):  # perhaps from a variable whose name is computed
        markers |= {each: lookups[each] for each in lookups if _COMPUTED_NAME.search(each)}
    if not markers:
        return resolved
    secrets = {}
    for place, template in options(marked(markers)):
        value = value_at(resolved, place)
        if isinstance(template, str) and any(each in template for each in markers.values()):
            reference = escape(template)
            for lookup, marker in markers.items():
                reference = re.sub(rf"(\\*){marker}", r"\1\1" + marker, reference)
                reference = reference.replace(marker, lookup)
            secrets[place] = Secret(value, reference)
        elif isinstance(template, Unresolved | None) and template != value and place in texts:
            secrets[place] = Secret(value, str(texts[place]))  # it is a part of a decoded secret
    marked_values: dict[str, Any] = replaced(resolved, secrets)
    return marked_values


def references_in(values: Mapping[str, Any]) -> dict[Place, str]:
    """The options of a stored recipe that read the environment."""
    return {p: text for p, text in options(values) if isinstance(text, str) and _lookups(text)}


def literal_secret_warnings(values: Mapping[str, Any]) -> list[str]:
    """For options that look like secrets. They are stored as written, since that is a guess."""
    return [
        f"{'.'.join(place)} looks like a secret, and is stored in recipe.yaml and in every "
        "checkpoint. Put it in an environment variable, and write ${oc.env:NAME}."
        for place, text in options(values)
        if isinstance(text, str) and not _lookups(text)
        # A short word is more often a name, as in `key: loss`.
        if (is_secret_key(".".join(place)) and len(text) >= 8) or without_secrets(text) != text
    ]


def is_secret_key(key: str) -> bool:
    """Whether a dotted key is an option that is named like a secret, or lies inside one."""
    place = tuple(key.split("."))
    return any(map(is_secret_name, place[len(_entry(place)) :]))


def redacted(value: Any, is_secret: bool = False) -> Any:
    """A recipe's values for printing: references stay, and other secrets become `***`."""
    if isinstance(value, Mapping):
        return {k: redacted(v, is_secret or is_secret_name(str(k))) for k, v in value.items()}
    if isinstance(value, list):
        flags = [str(each).startswith("--") and is_secret_name(str(each)) for each in value]
        return [redacted(v, is_secret or f) for v, f in zip(value, [False, *flags], strict=False)]
    if isinstance(value, str) and _lookups(value):
        return value
    if is_secret and not isinstance(value, bool | None):
        return "***"
    return without_secrets(value) if isinstance(value, str) else value


def options(values: Any) -> Iterator[tuple[Place, Any]]:
    """The values of the hooks, the loss terms and the custom model."""
    for place in _OPTIONS:
        if (section := value_at(values, place)) is not None:
            yield from leaves(section, place)


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in _items(value):
            yield from leaves(item, (*place, str(key)))
    else:
        yield place, value


def replaced(value: Any, changes: Mapping[Place, Any], place: Place = ()) -> Any:
    """A copy with new values at those of the places that it has."""
    if not changes or place in changes:
        return changes.get(place, value)
    if not isinstance(value, Mapping | list | tuple):
        return value
    items = {key: replaced(item, changes, (*place, str(key))) for key, item in _items(value)}
    return items if isinstance(value, Mapping) else list(items.values())


def escape(text: str) -> str:
    """Text that interpolation turns into `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def unescape(text: str) -> str:
    return re.sub(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", text)


def interpolations(text: str) -> Iterator[tuple[int, int]]:
    """Where each outermost `${...}` starts and ends."""
    depth = start = 0
    for brace in _BRACE.finditer(text):
        if depth:
            depth += -1 if brace[0] == "}" else 1
            if not depth:
                yield start, brace.end()
        elif brace[1] is not None and len(brace[1]) % 2 == 0:
            depth, start = 1, brace.end() - 2


def _lookups(text: str) -> list[str]:
    if "oc.env" not in text:
        return []
    return [text[start:end] for start, end in interpolations(text) if "oc.env" in text[start:end]]


def _substitute(text: str, markers: Mapping[str, str]) -> str:
    for start, end in reversed(list(interpolations(text))):
        if marker := markers.get(text[start:end]):
            before = text[:start].rstrip("\\")  # backslashes are doubled only before a `${`
            text = before + "\\" * ((start - len(before)) // 2) + marker + text[end:]
    return text


def _secret_markers(lookups: Mapping[str, str], marked: Any) -> dict[str, str]:
    """A variable is secret by its name, by its value, or by any place in which it is used."""
    # The user in `scheme://user:password@host` is no secret.
    texts = {p: re.sub(r"(?<=://)env\w{32}:", "user:", str(v)) for p, v in options(marked)}
    marked = replaced(marked, texts)
    entries = [value_at(marked, entry) for entry in {_entry(place) for place in texts}]
    used, shown = " ".join(texts.values()), str([public_settings(each) for each in entries])
    hidden = {each for each, marker in lookups.items() if shown.count(marker) < used.count(marker)}
    variables = {name for each in hidden for name in _VARIABLE.findall(each)}
    return {
        lookup: marker
        for lookup, marker in lookups.items()
        if lookup in hidden
        or any(name in variables or _is_secret_variable(name) for name in _VARIABLE.findall(lookup))
    }


def _has_secret_value(resolved: Any) -> bool:
    texts = " ".join(str(value) for _, value in options(resolved))
    return any(len(v) >= 4 and v in texts and _is_secret_variable(k) for k, v in os.environ.items())


def _is_secret_variable(name: str) -> bool:
    value = os.environ.get(name, "")
    return (is_secret_name(name) and name != "PWD") or without_secrets(value) != value


def _entry(place: Place) -> Place:
    """The hook, term or model that holds an option. Its own name makes nothing a secret."""
    return place[: 3 if place[0] == "loss" else 2]


def value_at(value: Any, place: Place) -> Any:
    for name in place:
        if isinstance(value, Mapping):
            value = value[name] if name in value else {str(k): value[k] for k in value}.get(name)
        elif isinstance(value, list | tuple) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def _items(value: Any) -> Any:
    return value.items() if isinstance(value, Mapping) else enumerate(value)
