"""The record of which checkpoints a run's earlier jobs kept, in `retention.json`."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from megatron_bridge.storage.durable import write_durably
from megatron_bridge.storage.json_files import read_json

_FILE = "retention.json"


class Retention(BaseModel):
    """A file, and not the hook's state, since it describes the folder: no rollback rewinds it."""

    options: dict[str, Any]
    """The values of the options that choose which checkpoints stay."""
    given: list[str]
    """Those of them that were set."""
    overridden: list[str]
    """Those of them that were set by an override."""
    subclass: str
    """Identifies a subclass that prunes in its own way, with its options."""
    protected: dict[str, list[int]] = {}
    """For an option that a later job left out, the steps that it had kept."""

    def is_asked_for(self, name: str, earlier: Self) -> bool:
        """Whether this job chose the option's value, and did not only fall back on it."""
        if name in self.overridden or name in earlier.overridden:
            return name in self.overridden
        is_new = name not in earlier.given or earlier.options.get(name) != self.options[name]
        return name in self.given and is_new

    @classmethod
    def read(cls, run_dir: Path) -> Self | None:
        with suppress(OSError, ValueError):
            if (run_dir / _FILE).is_file():
                return cls.model_validate(read_json(run_dir / _FILE))
        return None

    def write(self, run_dir: Path) -> None:
        write_durably(run_dir / _FILE, self.model_dump_json().encode())
