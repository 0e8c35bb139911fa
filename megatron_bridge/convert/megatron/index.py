"""Megatron's checkpoint files and keys, and an index of the weights in one. Needs no torch.

Only the keys differ from our parameter names. Inside a tensor, both use the same order for query,
key and value, and for gate and up.
"""

import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_bridge.core.shapes import EMBEDDING, OUTPUT
from megatron_bridge.errors import InputError
from megatron_bridge.storage.json_files import read_json
from megatron_bridge.storage.links import check_inside

CONFIG, METADATA, COMMON = "metadata.json", ".metadata", "common.pt"
LATEST = "latest_checkpointed_iteration.txt"
BACKEND = "torch_dist"
LAYERS = "decoder.layers."

# Transformer Engine fuses each norm into the next linear layer, and every spec uses those keys.
_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_NOT_WEIGHTS = ("optimizer.", "rng_state", "_extra_state")
_MOST_PROBLEMS_SHOWN = 8


def split_layer(name: str) -> tuple[int | None, str]:
    """The layer number, and the name without it, under which Megatron stacks all layers."""
    if found := re.fullmatch(rf"{re.escape(LAYERS)}(\d+)\.(.+)", name):
        return int(found[1]), LAYERS + found[2]
    return None, name


def with_fused_norms(name: str) -> str:
    for ours, theirs in _NORMS.items():
        name = re.sub(rf"(?<=\.){re.escape(ours)}(?=(weight|bias)$)", theirs, name)
    return name


def with_separate_norms(key: str) -> str:
    for ours, theirs in _NORMS.items():
        key = key.replace(theirs, ours)
    return key


@dataclass(frozen=True)
class MegatronChunk:
    """A block of a weight, which `torch.save` wrote into one of the data files."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    start: int
    length: int
    layer: int | None = None
    """If the stored block stacks several layers, the index of this layer in it."""


@dataclass(frozen=True)
class MegatronWeight:
    shape: tuple[int, ...]
    chunks: list[MegatronChunk]


@dataclass(frozen=True)
class MegatronIndex:
    path: Path
    weights: dict[str, MegatronWeight]

    def without_padding(self, vocab_size: int) -> "MegatronIndex":
        cut = {
            name: replace(weight, shape=(min(vocab_size, weight.shape[0]), *weight.shape[1:]))
            for name, weight in self.weights.items()
            if name in (EMBEDDING, OUTPUT)
        }
        return replace(self, weights=self.weights | cut)

    def check_holds(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Every parameter must be there. Extra weights are allowed, since patches may add them."""
        problems = []
        for name, shape in shapes.items():
            if name not in self.weights:
                advice = " (set model.tie_embeddings=true)" if name == OUTPUT else ""
                problems.append(f"{name} is missing{advice}")
            elif (stored := self.weights[name].shape) != shape:
                problems.append(f"{name} has the shape {stored}, and this model's {shape}")
        if (more := len(problems) - _MOST_PROBLEMS_SHOWN) > 0:
            problems[_MOST_PROBLEMS_SHOWN:] = [f"and {more} more"]
        if problems:
            raise InputError(
                f"{self.path} holds another model:"
                + "".join(f"\n  - {problem}" for problem in problems)
                + "\nGive the family, the sizes and the tokenizer that it was trained with."
            )


def is_megatron_checkpoint(path: Path) -> bool:
    return any((path / name).is_file() for name in (LATEST, METADATA))


def read_megatron_index(path: Path) -> MegatronIndex:
    try:
        path = checkpoint_at(path)
        for name in (CONFIG, METADATA):
            check_inside(path / name, path)
        _check_backend(path)
        with (path / METADATA).open("rb") as file:
            weights = dict(_weights(_InertUnpickler(file).load()))
        for name in {chunk.file for weight in weights.values() for chunk in weight.chunks}:
            check_inside(path / name, path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    except Exception as error:  # a broken pickle raises almost anything
        raise InputError(
            f"{path} is damaged: its metadata is not readable ({error!r:.80}). Copy it again."
        ) from None
    if not weights:
        raise InputError(f"{path} holds no {EMBEDDING}. Give the checkpoint of a GPTModel.")
    return MegatronIndex(path, weights)


def checkpoint_at(path: Path) -> Path:
    """The latest checkpoint, if `path` is Megatron-LM's --save folder, and otherwise `path`."""
    if not (path / LATEST).is_file():
        return path
    check_inside(path / LATEST, path)
    latest = (path / LATEST).read_text().strip()
    if latest != "release" and not latest.isdecimal():
        raise InputError(f"{path / LATEST} names no iteration. Give an iter_* folder.")
    return path / (latest if latest == "release" else f"iter_{int(latest):07d}")


def _check_backend(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a checkpoint that Megatron saved.")
    if not (path / CONFIG).is_file():
        raise InputError(
            f"{path} has no {CONFIG}, so it is not a complete distributed checkpoint. "
            f"Give one that Megatron saved with --ckpt-format {BACKEND}."
        )
    backend = read_json(path / CONFIG)["sharded_backend"]
    if backend != BACKEND:
        raise InputError(
            f"{path} has the format {backend}. Convert it with Megatron's "
            f"--ckpt-convert-format {BACKEND}."
        )


class _Inert:
    """A stub for any class or function that a pickle names. It only stores attributes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _InertUnpickler(pickle.Unpickler):
    """Imports nothing, so the pickle cannot run code."""

    def find_class(self, module: str, name: str) -> type:
        plain = {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}
        return plain.get((module, name)) or type(name, (_Inert,), {})


def _weights(metadata: Any) -> Iterator[tuple[str, MegatronWeight]]:
    tensors = {
        key: stored
        for key, stored in metadata.state_dict_metadata.items()
        if hasattr(stored, "chunks") and not any(word in key for word in _NOT_WEIGHTS)
    }
    prefixes = [key.removesuffix(EMBEDDING) for key in tensors if key.endswith(EMBEDDING)]
    if not prefixes:
        return
    prefix = min(prefixes, key=len)
    places = {
        (index.fqn, getattr(index, "offset", None)): (at.relative_path, at.offset, at.length)
        for index, at in metadata.storage_data.items()
    }
    for key, stored in tensors.items():
        if not key.startswith(prefix):
            continue
        name = with_separate_norms(key.removeprefix(prefix))
        chunks = [MegatronChunk(c.offsets, c.sizes, *places[key, c.offsets]) for c in stored.chunks]
        if name.startswith(LAYERS) and split_layer(name)[0] is None:
            for number in range(stored.size[0]):
                layer = MegatronWeight(stored.size[1:], list(_of_layer(chunks, number)))
                yield name.replace(LAYERS, f"{LAYERS}{number}.", 1), layer
        else:
            yield name, MegatronWeight(stored.size, chunks)


def _of_layer(stacked: list[MegatronChunk], number: int) -> Iterator[MegatronChunk]:
    for chunk in stacked:
        if 0 <= (layer := number - chunk.offset[0]) < chunk.shape[0]:
            yield replace(chunk, offset=chunk.offset[1:], shape=chunk.shape[1:], layer=layer)
