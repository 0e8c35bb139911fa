"""Reads any block of our parameters from a pretrained model's safetensors, and only that block."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from megatron_bridge.core.shapes import EMBEDDING, OUTPUT
from megatron_bridge.errors import InputError, some_of
from megatron_bridge.models.weight_map import HFTensor, WeightMap

_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_TO_COMPARE = 4096
# transformers reads both, and some of its releases write the old ones.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class _TensorHeader(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


class PretrainedWeights:
    """The constructor reads the files' headers, and checks them against the whole model."""

    def __init__(self, files: Sequence[Path], weight_map: WeightMap) -> None:
        self._weight_map = weight_map
        architecture = weight_map.architecture
        found = dict(self._read_headers(files))
        self._unused = {k: v for k, v in found.items() if k.endswith(architecture.buffers)}
        self._stored = {k: v for k, v in found.items() if k not in self._unused}
        self._second_copy: _TensorHeader | None = None
        if weight_map.model.tie_embeddings and architecture.head[OUTPUT] in self._stored:
            # Writers keep either name of a tied weight, or both.
            self._second_copy = self._stored.pop(architecture.head[OUTPUT])
            self._stored.setdefault(weight_map.parts[EMBEDDING][0].name, self._second_copy)
        if problems := list(self._problems()):
            raise InputError(
                f"the weights of {weight_map.model.pretrained} do not fit its config.json: "
                f"{'; '.join(problems)}. Use a whole {architecture.model_class}, saved by "
                "transformers."
            )

    def fill(self, name: str, offset: tuple[int, ...], block: torch.Tensor) -> None:
        """Set `block`, which starts at `offset` in our parameter `name`."""
        columns = [slice(at, at + n) for at, n in zip(offset[1:], block.shape[1:], strict=True)]
        for part in self._weight_map.parts[name]:
            stored = self._stored[part.name]
            # Reopened for each tensor, so that mapped pages do not accumulate in memory.
            with _open(stored.file) as file:
                tensor = file.get_slice(stored.key)
                for ours, theirs in _overlaps(part, offset[0], len(block)):
                    index = (theirs, *columns)
                    block[ours].copy_(tensor[index[::-1]].T if part.transposed else tensor[index])

    def unused_tensors(self) -> dict[str, torch.Tensor]:
        """The tensors in the files that are not parameters of our model."""
        tensors = {}
        for name, stored in self._unused.items():
            with _open(stored.file) as file:
                tensors[name] = file.get_tensor(stored.key)
        return tensors

    def check_tie(self) -> None:
        """If the files hold a tied weight twice, check that the copies are equal."""
        first = self._stored[self._weight_map.parts[EMBEDDING][0].name]
        if (second := self._second_copy) is None or second == first:
            return
        with _open(first.file) as one, _open(second.file) as other:
            left, right = one.get_slice(first.key), other.get_slice(second.key)
            starts = range(0, first.shape[0], _ROWS_TO_COMPARE)
            blocks = (slice(at, min(at + _ROWS_TO_COMPARE, first.shape[0])) for at in starts)
            if first.shape != second.shape or not all(left[b].equal(right[b]) for b in blocks):
                raise InputError(
                    f"{self._weight_map.model.pretrained} ties {second.key} to {first.key}, "
                    "but they differ. Set tie_word_embeddings to false in its config.json."
                )

    def _read_headers(self, files: Sequence[Path]) -> Iterator[tuple[str, _TensorHeader]]:
        architecture = self._weight_map.architecture
        head = architecture.head.values()
        for path in files:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    is_whole = key in head or key.startswith(f"{architecture.body}.")
                    tensor = file.get_slice(key)
                    stored = _TensorHeader(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
                    name = key if is_whole else f"{architecture.body}.{key}"
                    for old, new in _OLD_NAMES.items():
                        name = name.replace(old, new)
                    yield name, stored

    def _problems(self) -> Iterator[str]:
        wanted = {p.name: p.shape for parts in self._weight_map.parts.values() for p in parts}
        if missing := [name for name in wanted if name not in self._stored]:
            yield f"missing: {some_of(missing)}"
        if unexpected := [each.key for name, each in self._stored.items() if name not in wanted]:
            yield f"unexpected: {some_of(unexpected)}"
        both = [(self._stored[name], wanted[name]) for name in wanted if name in self._stored]
        if odd := [f"{s.key} is {s.shape}, not {shape}" for s, shape in both if s.shape != shape]:
            yield some_of(odd)
        if odd := [f"{s.key} ({s.dtype})" for s, _ in both if s.dtype not in _FLOATS]:
            yield f"quantised: {some_of(odd)}"


def _overlaps(part: HFTensor, top: int, height: int) -> Iterator[tuple[slice, slice]]:
    """The rows that a block shares with a stored tensor: a slice of each, the block's first."""
    position = 0
    for rows in part.rows:
        first, last = max(rows.start, top), min(rows.stop, top + height)
        if first < last:
            shift = position - rows.start
            yield slice(first - top, last - top), slice(first + shift, last + shift)
        position += len(rows)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot read {path} ({error}). Fetch it again; a clone needs `git lfs pull`."
        ) from None
