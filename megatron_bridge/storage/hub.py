"""Fetches files from the Hugging Face hub or a folder, with as few requests as possible.

The local cache is tried first. If it lacks a file, one rank of each node downloads it.
"""

import hashlib
import json
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from megatron_bridge.errors import InputError, first_line
from megatron_bridge.storage.json_files import read_json

T = TypeVar("T")

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"

# transformers may download and import a kernel that a config names as `org/repository`.
_HUB_KERNEL = re.compile(r'"\w*_implementation\w*": (\{[^{}/]*|"[^"/]*)/[^"]*"')
_ADVICE = "Give a Hugging Face id, or a folder that `save_pretrained` wrote."


@dataclass(frozen=True)
class Repository:
    """A pretrained model's files. Only uncached files are downloaded, and only if allowed."""

    name: str
    """A hub id, or an absolute path."""
    revision: str | None = None
    may_download: bool = True

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    def config(self) -> tuple[dict[str, Any], str | None]:
        """config.json, and the commit that it is from."""
        if self.is_folder and self.revision is not None:
            raise InputError(f"{self.name} is a folder. Remove pretrained_revision.")
        if self.is_folder and not Path(self.name).is_dir():
            raise InputError(f"there is no folder {self.name}. {_ADVICE}")
        if (path := self._find(CONFIG)) is None:
            raise InputError(f"{self.name} has no {CONFIG}. {_ADVICE}")
        return _read_json(path), None if self.is_folder else path.parent.name

    def generation_config(self) -> dict[str, Any]:
        return _read_json(path) if (path := self._find(GENERATION_CONFIG)) else {}

    def weight_files(self) -> list[Path]:
        if (path := self._find(WEIGHTS, WEIGHTS_INDEX)) is None:
            raise InputError(
                f"{self.name} has no {WEIGHTS}. Pickles such as pytorch_model.bin are not read, "
                "because loading one can run code. Convert it with transformers' "
                "`save_pretrained`, or set model.load_weights=false for the architecture alone."
            )
        if path.name == WEIGHTS:
            return [path]
        places = _read_json(path).get("weight_map")
        if not (places and isinstance(places, dict)):
            raise InputError(f"{path} has no weight_map. Fetch the model again.")
        return [self._shard(name) for name in sorted(set(map(str, places.values())))]

    def model_folder(self) -> Path:
        """A folder with the weights and config.json of one commit, for transformers to load."""
        folder = self.weight_files()[0].parent
        revision = None if self.is_folder else folder.name
        config, _ = Repository(self.name, revision, self.may_download).config()
        refuse_hub_kernels(self.name, config)
        return folder

    def _shard(self, name: str) -> Path:
        if Path(name).name != name or (path := self._find(name)) is None:
            raise InputError(f"{self.name} lacks {name}, which its index names. Fetch it again.")
        return path

    def _find(self, *names: str) -> Path | None:
        """The first of these files that exists."""
        if self.is_folder:
            existing = [Path(self.name, name) for name in names if Path(self.name, name).is_file()]
            return existing[0] if existing else None
        path, unknown = self._look_in_cache(names)
        if path is not None or not unknown or not self.may_download:
            return path
        with node_lock(self.name):
            path, unknown = self._look_in_cache(names)  # another rank may have downloaded it
            return path or self._download(unknown)

    def _look_in_cache(self, names: Sequence[str]) -> tuple[Path | None, list[str]]:
        """The first of these files that is cached, or else the names that the hub may have."""
        from huggingface_hub import try_to_load_from_cache

        unknown = []
        for name in names:
            cached = try_to_load_from_cache(self.name, name, revision=self.revision)
            if isinstance(cached, str):
                return Path(cached), []
            if cached is None:
                unknown.append(name)
        return None, unknown

    def _download(self, names: Sequence[str]) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        for name in names:
            try:
                return Path(hf_hub_download(self.name, name, revision=self.revision))
            except errors.RemoteEntryNotFoundError:
                continue
            except Exception as error:  # the hub, its HTTP client and the disk have their own kinds
                raise InputError(
                    f"{self.name} is no folder here, and the hub did not give its {name} "
                    f"({first_line(error)}). Check the name and the network; a gated model needs "
                    "`hf auth login`."
                ) from None
        return None


def refuse_hub_kernels(name: str, config: dict[str, Any]) -> None:
    if kernel := _HUB_KERNEL.search(json.dumps(config)):
        raise InputError(
            f"the {CONFIG} of {name} asks for code from the hub ({kernel[0]:.200}). "
            "Remove that field."
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = read_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} ({error}). Fetch the model again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no JSON object. Fetch the model again.")
    return values


@contextmanager
def node_lock(subject: str) -> Iterator[None]:
    """Let only one rank of this node at a time ask the hub about `subject`."""
    from filelock import FileLock

    name = _digest(json.dumps([socket.gethostname(), os.getuid(), subject]))
    with ExitStack() as held:
        with suppress(OSError):  # without a lock every rank asks, which is only slower
            held.enter_context(FileLock(Path(tempfile.gettempdir(), f"megatron-hooks-{name}.lock")))
        yield


def cache_first(
    identity: Sequence[str | None], load: Callable[[bool], T], outline: Callable[[T], str]
) -> T:
    """Load with a library that would otherwise contact the hub every time.

    `load(True)` reads only the cache. A half-filled cache may load without an error but give a
    different result. So an online load stores a digest of its result's `outline` as a receipt,
    and an offline load is accepted only if it matches the receipt.
    """
    from huggingface_hub import constants

    subject = json.dumps(list(identity))
    receipt = Path(constants.HF_ASSETS_CACHE, "megatron-hooks", _digest(subject))

    def from_cache() -> T | None:
        with suppress(Exception):  # whatever is wrong with the cache, a download may repair it
            if receipt.read_text() == _digest(outline(cached := load(True))):
                return cached
        return None

    if constants.HF_HUB_OFFLINE:
        return load(True)
    if (found := from_cache()) is not None:
        return found
    with node_lock(subject):
        if (found := from_cache()) is not None:  # another rank has downloaded it
            return found
        loaded = load(False)
        with suppress(OSError):  # the cache may be read-only
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(_digest(outline(loaded)))
        return loaded


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
