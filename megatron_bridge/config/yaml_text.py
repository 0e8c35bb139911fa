"""Reads and writes YAML in OmegaConf's dialect, within the limits."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_bridge.errors import RecipeError, first_line
from megatron_bridge.storage.text import open_text


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        return parse_yaml(file.read(), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    """Plain values, with each `${}` left as it was written."""
    try:
        return OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces, not tabs." if "\t" in text else "Correct the YAML there."
        raise RecipeError(f"{origin}{line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise RecipeError(f"{origin}: {first_line(error)}. Correct the YAML.") from None
    except AssertionError:  # how OmegaConf refuses a document that is a bare number
        return None


def format_yaml(values: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(OmegaConf.create(values))
