"""Reads a run's `recipe.yaml` as data: it follows no `base`, and fills in no `${}`."""

from pathlib import Path
from typing import Any

from megatron_bridge.config.loading import with_overrides
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.secret_references import (
    interpolations,
    leaves,
    references_in,
    replaced,
    unescape,
)
from megatron_bridge.config.yaml_text import parse_yaml, read_yaml
from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import check_inside
from megatron_bridge.storage.locations import Location

RECIPE_FILE = "recipe.yaml"
ASK_FOR_TRUST = "If you trust the run, add --trust-code (in Python, trust_code=True)."


def read_stored_values(run_dir: Location) -> dict[str, Any]:
    """The values as a manifest holds them: a secret is the text of its reference."""
    path = run_dir / RECIPE_FILE
    check_inside(path, run_dir)
    if not isinstance(values := _read_values(path), dict):
        raise InputError(f"{path} holds no settings. Restore it from a copy.")
    references = references_in(values)
    texts = {p: text for p, text in leaves(values) if isinstance(text, str) and p not in references}
    unfilled = [".".join(place) for place, text in texts.items() if any(interpolations(text))]
    if "base" in values or unfilled:
        use = "has a `base`" if "base" in values else f"has a `${{}}` in {unfilled[0]}"
        raise InputError(f"{path} {use}, which is not followed unasked. {ASK_FOR_TRUST}")
    return dict(replaced(values, {place: unescape(text) for place, text in texts.items()}))


def load_stored_recipe(run_dir: Path, home: Location | None = None) -> Recipe:
    """For comparing, not for running: its references stay text. `home` is a remote run's."""
    values = read_stored_values(home or run_dir)
    return Recipe.from_dict(with_overrides(values | {"run_dir": run_dir}, (), folder=run_dir))


def _read_values(path: Location) -> Any:
    if isinstance(path, Path):
        return read_yaml(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a run's URL.")
    return parse_yaml(path.read_bytes().decode(errors="replace"), str(path))
