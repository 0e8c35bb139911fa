"""Reads the average of several checkpoints' tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.core.saved_state import WEIGHTS
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.errors import InputError

_ELEMENTS_AT_ONCE = 1 << 25  # bounds the host memory that the sums take


def fill_with_average(spans: Iterable[Span], checkpoints: Sequence[StoredTensors]) -> None:
    """Each element is summed alone, in fp64 on the host, so every layout gets the same bits."""
    for span in spans:
        for first in range(0, len(span.values), _ELEMENTS_AT_ONCE):
            values = span.values[first : first + _ELEMENTS_AT_ONCE]
            part = replace(span, values=values, start=span.start + first)
            combine = _mean if values.is_floating_point() else _common_value
            combined = replace(part, values=combine(part, checkpoints))
            for piece, new in zip(part.pieces(), combined.pieces(), strict=True):
                piece.view.copy_(new.view)


def _mean(span: Span, checkpoints: Sequence[StoredTensors]) -> torch.Tensor:
    total = torch.zeros(len(span.values), dtype=torch.float64, device="cpu")
    for values in _read_each(span, checkpoints, torch.float64):
        total += values
    # A 16-bit weight must be the rounding of its fp32 master.
    return total.div_(len(checkpoints)).to(torch.promote_types(span.values.dtype, torch.float32))


def _common_value(span: Span, checkpoints: Sequence[StoredTensors]) -> torch.Tensor:
    stored = _read_each(span, checkpoints, span.values.dtype)
    first = next(stored).clone()
    for other, values in zip(checkpoints[1:], stored, strict=True):
        if not values.equal(first):
            raise InputError(
                f"init_from: {span.key.removeprefix(WEIGHTS)} is of {first.dtype}, which cannot "
                f"be averaged, and it differs between {checkpoints[0].path} and {other.path}. "
                "Start from a single checkpoint."
            )
    return first


def _read_each(
    span: Span, checkpoints: Sequence[StoredTensors], dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """Each checkpoint's values of the span, in one buffer that the next overwrites."""
    values = torch.zeros(len(span.values), dtype=dtype, device="cpu")
    for stored in checkpoints:
        with listing.damage_as_input_error(stored.path):
            stored.fill([replace(span, values=values)])
        yield values
