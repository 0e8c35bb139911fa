"""The files that every run keeps in its folder, whatever its hooks."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.run import State


def folder_problems(folder: Path) -> Iterator[str]:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        yield f"run_dir: {nearest} is a file, not a folder. Choose another run_dir."
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield f"run_dir: you may not write in {nearest}. Choose another run_dir."


class RunFolder:
    """Every rank can count on the folder. Only the main rank writes these files."""

    def __init__(self, path: Path, is_main: bool) -> None:
        self.path, self._is_main = path, is_main
        self._created = [folder for folder in (path, *path.parents) if not folder.exists()]
        self._has_begun = False
        path.mkdir(parents=True, exist_ok=True)

    def begin(self, recipe: Recipe, step: int) -> None:
        self._has_begun = True
        self._write("recipe.yaml", recipe.to_yaml())
        self.write_status("running", step, "")

    def write_status(self, state: State, step: int, reason: str) -> None:
        if self._has_begun:
            status = {"state": state, "step": step, "reason": reason}
            self._write("status.json", json.dumps(status, indent=2) + "\n")

    def close(self) -> None:
        """A run that never began leaves nothing behind."""
        with suppress(OSError):
            for folder in () if self._has_begun else self._created:
                folder.rmdir()

    def _write(self, name: str, text: str) -> None:
        if self._is_main:
            partial = self.path / f".{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(self.path / name)
