"""Reads any block of our weights from a pretrained model's safetensors, and only that block."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from megatron_bridge import limits
from megatron_bridge.core.shapes import EMBEDDING, OUTPUT
from megatron_bridge.errors import InputError, some_of
from megatron_bridge.families.hf_config import FP8_BLOCK
from megatron_bridge.models.weight_map import HFTensor, WeightMap

_FLOATS = ("F64", "F32", "F16", "BF16")
_FP8, _SCALES = "F8_E4M3", "_scale_inv"
_ROWS_AT_ONCE = 4096
# transformers 5 may save a layer's experts as it holds them: stacked, with gate and up fused.
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


class _TensorHeader(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    expert: tuple[int, ...] = ()
    """The tensor's index in a stack of experts."""
    first_row: int = 0


class PretrainedWeights:
    """The constructor reads the files' headers, and checks them against the whole model."""

    def __init__(self, files: Sequence[Path], weight_map: WeightMap) -> None:
        self._weight_map, model, family = weight_map, weight_map.model, weight_map.family
        self._stored = dict(self._read_headers(files))
        self._unused: dict[str, _TensorHeader] = {}
        self.notes: list[str] = []
        """What the user should know about how the files are read."""
        for pattern, description in family.left_out.items():
            search = re.compile(pattern.replace("{num_layers}", str(model.num_layers))).search
            names = list(filter(search, self._stored))
            self._unused |= {name: self._stored.pop(name) for name in names}
            if names and description:
                self.notes.append(f"{model.pretrained}: {description} is not imported or exported.")
        self._block = (model.pretrained_config or {}).get(FP8_BLOCK)
        self._scales = {
            name: self._stored.pop(name + _SCALES)
            for name, header in list(self._stored.items())
            if self._block and header.dtype == _FP8 and name + _SCALES in self._stored
        }
        if self._scales:
            self.notes.append(
                f"{model.pretrained}: its FP8 weights are dequantised as they are read."
            )
        self._means: dict[str, torch.Tensor] = {}
        self._second_copy: _TensorHeader | None = None
        if model.tie_embeddings and (head := weight_map.their_names(OUTPUT)[0]) in self._stored:
            # Writers keep either name of a tied weight, or both.
            self._second_copy = self._stored.pop(head)
            self._stored.setdefault(weight_map.parts[EMBEDDING][0].name, self._second_copy)
        if problems := list(self._problems()):
            raise InputError(
                f"the weights of {model.pretrained} do not fit its config.json: "
                f"{'; '.join(problems)}. Use a whole {family.model_class}, saved by transformers."
            )

    def fill(self, name: str, offset: tuple[int, ...], block: torch.Tensor) -> None:
        """Set `block`, which starts at `offset` in our weight `name`.

        The rows of added tokens, which the files lack, get the mean of the others.
        """
        columns = [slice(at, at + n) for at, n in zip(offset[1:], block.shape[1:], strict=True)]
        for part in self._weight_map.parts[name]:
            overlaps = list(_overlaps(part, offset[0], len(block)))
            if not overlaps:
                continue
            # Reopened for each tensor, so that mapped pages do not accumulate in memory.
            with _open(self._stored[part.name].file) as file:
                for ours, theirs in overlaps:
                    index = (theirs, *columns)[:: -1 if part.transposed else 1]
                    values = self._read(file, part.name, index)
                    block[ours].copy_(values.T if part.transposed else values)
        if len(added := block[max(0, self._weight_map.shapes[name][0] - offset[0]) :]):
            added.copy_(self._mean_row(name)[tuple(columns)])

    def unused_tensors(self) -> dict[str, torch.Tensor]:
        """The tensors in the files that are not weights of our model."""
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
            blocks = _row_blocks(first.shape[0])
            if first.shape != second.shape or not all(left[b].equal(right[b]) for b in blocks):
                raise InputError(
                    f"{self._weight_map.model.pretrained} ties {second.key} to {first.key}, "
                    "but they differ. Set tie_word_embeddings to false in its config.json."
                )

    def _read(self, file: Any, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        stored, (rows, *others) = self._stored[name], index
        shifted = slice(rows.start + stored.first_row, rows.stop + stored.first_row)
        values: torch.Tensor = file.get_slice(stored.key)[(*stored.expert, shifted, *others)]
        if (scales := self._scales.get(name)) is None:
            return values
        with _open(scales.file) as other:
            factors: torch.Tensor = other.get_tensor(scales.key)
        for axis, (part, size) in enumerate(zip(index, self._block or (), strict=True)):
            factors = factors.index_select(axis, torch.arange(part.start, part.stop) // size)
        return values.float() * factors

    def _mean_row(self, name: str) -> torch.Tensor:
        if name not in self._means:
            (part,), (rows, *others) = self._weight_map.parts[name], self._weight_map.shapes[name]
            columns = [slice(0, size) for size in others]
            total = torch.zeros(others, dtype=torch.float64)
            for block in _row_blocks(rows):
                with _open(self._stored[part.name].file) as file:
                    total += self._read(file, part.name, (block, *columns)).double().sum(0)
            self._means[name] = (total / rows).float()
        return self._means[name]

    def _read_headers(self, files: Sequence[Path]) -> Iterator[tuple[str, _TensorHeader]]:
        family = self._weight_map.family
        body = family.layer_prefix.partition(".")[0]  # old checkpoints lack it
        roots = {body, *(name.partition(".")[0] for name in family.modules.values())}
        renames = [(re.compile(old), new) for old, new in family.renames.items()]
        for path in files:
            with _open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(key)
                    whole = _TensorHeader(path, key, tuple(tensor.get_shape()), tensor.get_dtype())
                    for name, header in _unstacked(whole):
                        for old, new in renames:
                            name = old.sub(new, name)
                        yield name if name.partition(".")[0] in roots else f"{body}.{name}", header

    def _problems(self) -> Iterator[str]:
        wanted = {p.name: p.shape for parts in self._weight_map.parts.values() for p in parts}
        if missing := [name for name in wanted if name not in self._stored]:
            yield f"missing: {some_of(missing)}"
        if unexpected := [each.key for name, each in self._stored.items() if name not in wanted]:
            yield f"unexpected: {some_of(unexpected)}"
        present = {name: self._stored[name] for name in wanted if name in self._stored}
        both = [(header, wanted[name]) for name, header in present.items()]
        for name, scales in self._scales.items():
            sizes = zip(self._stored[name].shape, self._block or (), strict=False)
            both.append((scales, tuple(math.ceil(size / block) for size, block in sizes)))
        if odd := [f"{s.key} is {s.shape}, not {shape}" for s, shape in both if s.shape != shape]:
            yield some_of(odd)
        plain = (h for name, h in present.items() if name not in self._scales or len(h.shape) != 2)
        if odd := [f"{each.key} ({each.dtype})" for each in plain if each.dtype not in _FLOATS]:
            yield f"quantised: {some_of(odd)}"


def _unstacked(whole: _TensorHeader) -> Iterator[tuple[str, _TensorHeader]]:
    """Each expert's matrices in a stack, under the names that they have when stored singly."""
    if (found := _STACKED.fullmatch(whole.key)) is None or len(whole.shape) != 3:
        yield whole.key, whole
        return
    kinds, (experts, rows, columns) = found[2].split("_"), whole.shape
    height = rows // len(kinds)
    for expert in range(min(experts, limits.EXPERTS.most)):
        for place, kind in enumerate(kinds):
            header = whole._replace(
                shape=(height, columns), expert=(expert,), first_row=place * height
            )
            yield f"{found[1]}.{expert}.{kind}_proj.weight", header


def _row_blocks(rows: int) -> Iterator[slice]:
    return (slice(at, min(at + _ROWS_AT_ONCE, rows)) for at in range(0, rows, _ROWS_AT_ONCE))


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
