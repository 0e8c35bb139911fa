"""Marks that the YAML reader leaves on values, for the schema to act on."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


class Located(str):
    """A string that remembers which folder it is relative to, should it prove to be a path."""

    folder: Path


def locate(text: str, folder: Path) -> Located:
    located = Located(text)
    located.folder = folder
    return located


def anchor(path: str | Path, written: object) -> Path:
    """Make `path` absolute from the folder in which `written` was stated."""
    folder = written.folder if isinstance(written, Located) else Path.cwd()
    return Path(os.path.normpath(folder / os.path.expanduser(path)))


def hub_id_or_path(written: str | Path) -> str:
    """A name such as `org/model` is the hub's, unless there is a file or folder of that name."""
    path = anchor(written, written)
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(written)) and not path.exists()
    return str(written if is_hub_id else path)


@dataclass(frozen=True)
class Unresolved:
    """Stands for `???` or a broken `${}`, so that it is reported beside the other problems."""

    why: str
