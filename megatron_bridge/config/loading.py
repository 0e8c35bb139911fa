"""Reads a recipe's YAML files and `key=value` overrides, and resolves `base`, `${}` and `???`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_bridge import limits
from megatron_bridge.config.interpolation import Interpolator, Keys
from megatron_bridge.config.options import Located, Unresolved, anchor, locate
from megatron_bridge.config.secret_references import (
    Place,
    Secret,
    escape,
    options,
    references_in,
    replaced,
    with_secrets_marked,
)
from megatron_bridge.config.yaml_text import format_yaml, parse_yaml, read_yaml
from megatron_bridge.errors import RecipeError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout keeps them beside it.
BUNDLED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

Overrides = Iterable[str] | Mapping[str, Any]


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def read_values(source: str | Path, overrides: Overrides = ()) -> dict[str, Any]:
    """The values of a recipe file or bundled recipe, with its bases and overrides applied."""
    return _finish(_read_with_bases(_find(str(source)), ()), overrides)


def repeatable(overrides: Overrides) -> Overrides:
    """The same overrides, in a form that can be iterated twice."""
    if isinstance(overrides, Mapping):
        return overrides
    return [overrides] if isinstance(overrides, str) else list(overrides)


def overridden_keys(overrides: Overrides) -> Iterator[str]:
    """The dotted keys that valid overrides set, also inside a section that they give whole."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        if isinstance(value, Mapping) and value:
            yield from overridden_keys({f"{key}.{name}": each for name, each in value.items()})
        else:
            yield key


def with_overrides(
    values: Mapping[str, Any],
    overrides: Overrides,
    *,
    folder: Path | None = None,
    references: Mapping[Place, str] | None = None,
) -> dict[str, Any]:
    """Override values that are resolved already, such as the recipe in a checkpoint.

    Of these values, only the `references` are filled in. Their paths are relative to `folder`.
    """
    limits.check_structure(values)
    return _finish(_locate_all(_escape(values, references), folder or Path.cwd()), overrides)


def take_secrets(values: Mapping[str, Any]) -> tuple[Any, dict[Place, Secret]]:
    """The values with their secrets filled in, and those secrets.

    A reference that this module has not read, such as one from `Recipe.to_dict`, is resolved here.
    """

    def secrets_in(marked: Any) -> dict[Place, Secret]:
        return {place: each for place, each in options(marked) if isinstance(each, Secret)}

    def filled(secrets: dict[Place, Secret]) -> Any:
        return replaced(values, {place: each.value for place, each in secrets.items()})

    secrets = secrets_in(values)
    unread = {p: text for p, text in references_in(values).items() if not isinstance(text, Located)}
    if unread:
        secrets |= secrets_in(with_overrides(filled(secrets), (), references=unread))
    return filled(secrets), secrets


def _finish(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, str):
        overrides = [overrides]
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        limits.check_override(key, value)
        values = _override(values, key.split("."), _locate_all(value, Path.cwd()), key)
    limits.check_structure(values)
    return with_secrets_marked(
        values, _fill_in(values), lambda marked: _fill_in(_locate_all(marked, Path.cwd()))
    )


def _fill_in(values: dict[str, Any]) -> Any:
    return _resolve(Interpolator(_map_text(values, str)), values, values, ())


def _find(name: str) -> Path:
    path, bundled = anchor(name, name), bundled_recipes()
    if path.is_file():
        return path
    if name in bundled:
        return bundled[name]
    raise RecipeError(
        f"there is no recipe file {path}, and no bundled recipe of that name. "
        + suggest(name, bundled)
    )


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        chain = " -> ".join(str(file) for file in (*children, path))
        raise RecipeError(f"base: the recipes inherit in a circle ({chain}). Remove one `base`.")
    limits.BASES.check(len(children) + 1, "base")
    values = read_yaml(path)
    if not isinstance(values, dict) or not values:
        raise RecipeError(f"{path} holds no settings. A recipe has lines of `key: value`.")
    base = _locate_all(values.pop("base", None), path.parent)
    # A bundled recipe's paths are relative to the working directory, not to the installed package.
    values = _locate_all(values, Path.cwd() if path.parent == BUNDLED else path.parent)
    if base is None:
        return dict(values)
    if not isinstance(base, str):
        raise RecipeError(f"base: expected one recipe's path or name in {path}, not {base!r}.")
    return dict(_merge(_read_with_bases(_find(base), (*children, path)), values))


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, written = text.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise RecipeError(f"{text!r} is not an override. Write key=value, as in optimizer.lr=1e-3.")
    if written.startswith(("[", "{", '"', "'")) or re.fullmatch(
        r"[\w.+~][\w.+-]*|-[\w.+-]+", written
    ):
        return key, parse_yaml(f"value: {written}", f"the override {text!r:.200}")["value"]
    # Anything else is text: in a path, YAML would take ` #` for a comment and `: ` for a key.
    return key, written


def _merge(base: Any, child: Any) -> Any:
    if not (_is_section(base) and _is_section(child)):
        return child
    return base | {key: _merge(base.get(key), value) for key, value in child.items()}


def _is_section(value: Any) -> bool:
    """A mapping with numbers as keys is a schedule, which is replaced whole and not merged."""
    return isinstance(value, dict) and not any(str(key)[:1].isdigit() for key in value)


def _override(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return _merge(node, value)
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise RecipeError(f"{key}: that list has {len(node)} items, counted from 0.")
        index = int(head)
        return [*node[:index], _override(node[index], rest, value, key), *node[index + 1 :]]
    section = node if isinstance(node, dict) else {}
    name = int(head) if head.isdecimal() else head
    return section | {name: _override(section.get(name), rest, value, key)}


def _map_text(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(str(value)) if isinstance(value, str | Path) else value


def _locate_all(value: Any, folder: Path) -> Any:
    return _map_text(value, lambda text: locate(text, folder))


def _resolve(interpolator: Interpolator, written: Any, root: dict[str, Any], keys: Keys) -> Any:
    """Resolve interpolations one value at a time, so that one error does not hide the next."""
    if isinstance(written, Located):
        value = interpolator.fill(written, keys)
        if isinstance(value, Unresolved):
            return value
        return _locate_all(value, _folder_of(written, root))
    if not isinstance(written, dict | list):
        return written
    items = written.items() if isinstance(written, dict) else enumerate(written)
    resolved = {key: _resolve(interpolator, item, root, (*keys, key)) for key, item in items}
    return resolved if isinstance(written, dict) else list(resolved.values())


def _folder_of(text: Located, root: dict[str, Any]) -> Path:
    """`${run_dir}/traces` is relative to wherever `run_dir` is."""
    if text.startswith("${oc.env:"):
        return Path.cwd()
    reference = re.match(r"\$\{(\w[\w.]*)\}", text)
    if reference is None:
        return text.folder
    target: Any = root
    for key in reference[1].split("."):
        target = target.get(key) if isinstance(target, dict) else None
    return _folder_of(target, root) if isinstance(target, Located) else text.folder


def _escape(values: Mapping[str, Any], references: Mapping[Place, str] | None) -> Any:
    return replaced(_map_text(values, escape), references or {})


def to_json(values: Mapping[str, Any], references: Mapping[Place, str] | None = None) -> str:
    return json.dumps(_escape(values, references), indent=2, ensure_ascii=False) + "\n"


def to_yaml(values: Mapping[str, Any], references: Mapping[Place, str] | None = None) -> str:
    """YAML that `read_values` reads back unchanged."""
    return format_yaml(_escape(values, references))
