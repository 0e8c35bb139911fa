"""Reads and writes YAML in OmegaConf's dialect, within the limits.

OmegaConf's own reader wraps every value in an object, which takes seconds for a long list.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from megatron_bridge import limits
from megatron_bridge.errors import RecipeError, first_line
from megatron_bridge.storage.text import open_text

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes `1e-3` and `1.0e3` for text.
_FLOAT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Refuse a repeated key, before `<<` adds the keys that may be overridden."""
        if not hasattr(node, "is_flat"):  # an anchored mapping comes here for each alias
            seen = set()
            for key, _ in node.value:
                if key.tag == f"{_TAG}null":
                    raise _error("found a null key", key)
                if key.tag == f"{_TAG}str":
                    if key.value in seen:
                        raise _error(f"found duplicate key {key.value:.200}", key)
                    seen.add(key.value)
            super().flatten_mapping(node)
            vars(node)["is_flat"] = True

    def construct_integer(self, node: yaml.ScalarNode) -> Any:
        """Converting a long numeral is slow, so it gets a value that is refused with its key."""
        is_long = len(node.value) > 10 * limits.DIGITS.most
        return limits.TOO_MANY_DIGITS if is_long else self.construct_yaml_int(node)

    def construct_path(self, node: yaml.SequenceNode) -> Path:
        return Path(*self.construct_sequence(node))


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+0123456789"))
_Loader.yaml_implicit_resolvers = {
    start: [each for each in resolvers if each[0] != f"{_TAG}timestamp"]
    for start, resolvers in _Loader.yaml_implicit_resolvers.items()
}
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
for _name in ("Path", "PosixPath", "_local.Path", "_local.PosixPath"):
    _Loader.add_constructor(f"{_TAG}python/object/apply:pathlib.{_name}", _Loader.construct_path)


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        return parse_yaml(file.read(limits.FILE.most + 1), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Plain values, with each `${}` left as it was written."""
    limits.FILE.check(len(text), origin)
    try:
        _check_shape(text, origin)
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # libyaml's own limit, met as it reads ahead
            raise RecipeError(limits.DEPTH.problem(origin + line)) from None
        advice = "Indent with spaces, not tabs." if "\t" in text else "Correct the YAML there."
        raise RecipeError(f"{origin}{line}: {error.problem}. {advice}") from None
    except RecipeError:
        raise
    except Exception as error:  # a value that does not suit its `!!tag` raises many kinds
        raise RecipeError(f"{origin}: {first_line(error):.200}. Correct the YAML.") from None
    limits.check_structure(values, origin)
    return values


def format_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def _check_shape(text: str, origin: str) -> None:
    """Count from the parser's events: deep nesting crashes libyaml, and `<<` copies its aliases."""
    count, sizes = 0.0, dict[str | None, float]()
    # For each open collection: its anchor, the count before it, and its parent's `weight` and
    # `items`, and its key. In a mapping, two nodes make one value.
    opened: list[tuple[str | None, float, float, float, str | None]] = []
    weight, items, key = 0.0, 0.0, None
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.NodeEvent):
            count += weight
            items += weight
            if items > limits.SOURCES.most:
                keys = tuple(each[-1] for each in opened[1:])
                if keys in limits.SOURCE_LISTS:
                    raise RecipeError(limits.SOURCES.problem(f"{origin}: data.{keys[1]}"))
        if isinstance(event, yaml.ScalarEvent):
            key = event.value
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count, weight, items, key))
            weight, items = 0.5 if isinstance(event, yaml.MappingStartEvent) else 1, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, weight, items, _ = opened.pop()
            sizes[anchor] = count - before
        if count > limits.VALUES.most or len(opened) > limits.DEPTH.most:
            limit = limits.VALUES if count > limits.VALUES.most else limits.DEPTH
            line = f", line {event.start_mark.line + 1}" if event.start_mark else ""
            raise RecipeError(limit.problem(origin + line))


def _error(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
