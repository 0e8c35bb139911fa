"""A checkpoint's manifest.json, and what counts as damage. Needs no torch."""

import errno
import json
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, field_serializer

from megatron_bridge import limits
from megatron_bridge.config.sections.base import Split
from megatron_bridge.core.precision import LowPrecision, Precision
from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint
from megatron_bridge.core.run import Reduction
from megatron_bridge.core.saved_state import StoredFeed, StoredOptimizer, StoredRecord, StoredState
from megatron_bridge.errors import InputError
from megatron_bridge.storage.durable import write_durably
from megatron_bridge.storage.json_files import parse_json
from megatron_bridge.storage.locations import Location

FORMAT = 1
RELEASED_RULES = 2
MANIFEST, INDEX = "manifest.json", "index.json"


_Float = Annotated[float, PlainSerializer(repr)]  # as text, since JSON has no NaN


class Damaged(Exception):
    """A checkpoint's files are missing or are not what was written."""


class Pending(StoredRecord):
    """What hooks have asked for or logged, and the next step is to carry out or report."""

    requests: tuple[dict[str, Any], ...] = ()
    metrics: tuple[tuple[str, Reduction, _Float, _Float], ...] = ()
    """Each metric's name, reduction, total and weight."""


class Parent(StoredRecord):
    """The checkpoint that a run branched from, and the run that it was a part of."""

    run: str
    checkpoint: str
    step: int


class Manifest(StoredRecord):
    format: int = FORMAT
    progress: Progress
    tags: tuple[str, ...] = ()
    metrics: dict[str, bool | int | float]
    recipe: dict[str, Any]
    world_size: int
    precision: Precision
    vocab_size: int
    tokenizer: str
    data: dict[Split, str]
    record_rules: dict[Split, int] = Field(default_factory=dict)
    """The version of the rules that read each split. The first release wrote none: it had 2."""
    optimizer: StoredOptimizer
    parameter_states: dict[str, StoredState]
    hooks: dict[str, Any]
    """Every hook of the run, with its encoded state."""
    given_hooks: dict[str, dict[str, str]] = Field(default_factory=dict)
    """The class and numeric options of the hooks that are not in `recipe`, to announce changes."""
    patches: tuple[str, ...] = ()
    merges: dict[str, tuple[dict[str, str], ...]] | None = None
    """What `SplitLinear.declare_merge` declared, by layer. The first release wrote none."""
    rollbacks: tuple[Rollback, ...] = ()
    feed: StoredFeed | None = None
    kernels: dict[str, str] = Field(default_factory=dict)
    """`run.kernels`. The first release had only eager kernels, and did not write this field."""
    generation_config: str | None = None
    """The model's generation settings, as the text of a JSON file, since that may hold infinity."""
    parent: Parent | None = None
    due_to_stop: bool = False
    background: bool = False
    """Whether hooks asked for an async save, which a stop may still have made synchronous."""
    pending: Pending = Field(default_factory=Pending)
    index_crc32: int = 0

    @field_serializer("precision")
    def _without_unused_options(self, precision: Precision) -> dict[str, Any]:
        """An earlier release would report an option that it does not know as damage."""
        fields = LowPrecision.model_fields
        unused = {key for key, field in fields.items() if getattr(precision, key) == field.default}
        return precision.model_dump(mode="json", exclude=unused)

    def summary(self, path: Location) -> SavedCheckpoint:
        return SavedCheckpoint(
            path=path,
            progress=self.progress,
            tags=self.tags,
            metrics=self.metrics,
            due_to_stop=self.due_to_stop,
        )


def read_manifest(folder: Location) -> Manifest:
    with suppress(OSError):  # reading reports it
        limits.JSON_FILE.check((folder / MANIFEST).stat().st_size, str(folder / MANIFEST))
    content = read_stored(folder / MANIFEST)
    try:
        values = parse_json(content)
        if values.pop("crc32") != _checksum(values):
            raise Damaged(f"{MANIFEST} fails its checksum")
        stored_format = values["format"]
        manifest = Manifest.model_validate(values) if stored_format <= FORMAT else None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST} is not readable") from None
    if manifest is None:
        raise InputError(
            f"{folder} has checkpoint format {stored_format}, and this version reads up to "
            f"{FORMAT}. Upgrade megatron-bridge-hooks."
        )
    named = re.fullmatch(r"step_(\d+)", folder.name)
    if named and folder.parent.name == "checkpoints" and int(named[1]) != manifest.progress.step:
        raise Damaged(f"it holds step {manifest.progress.step}")
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_durably(folder / MANIFEST, manifest_bytes(manifest))


def manifest_bytes(manifest: Manifest) -> bytes:
    values = manifest.model_dump(mode="json")
    text = json.dumps(values | {"crc32": _checksum(values)}, indent=2)
    return f"{text}\n".encode()


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def read_stored(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None


def unreadable(path: Location, error: OSError) -> Exception:
    """An error that is transient, or that the user can fix, must not count as damage."""
    if error.errno == errno.ENOENT:
        return Damaged(f"{path.name} is missing")
    if error.errno in (errno.EIO, errno.EISDIR, errno.ENOTDIR):
        return Damaged(f"{path.name} cannot be read ({error.strerror})")
    return InputError(f"cannot read {path}: {error.strerror}. Mend that, and try again.")
