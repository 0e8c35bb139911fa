"""Loads any boxes of the weights in a checkpoint of Megatron's, whichever ranks wrote them."""

import io

import torch

from megatron_bridge.checkpoint.manifest import Damaged
from megatron_bridge.convert.megatron.index import MegatronChunk, MegatronIndex
from megatron_bridge.engine.distributed.spans import Piece, Span
from megatron_bridge.errors import InputError


def fill_from_megatron(index: MegatronIndex, name: str, span: Span) -> None:
    """Reads only the records that the span overlaps, each once. Not a collective."""
    pieces, filled = list(span.pieces()), 0
    for record in index.weights[name].records:
        overlaps = [overlap for piece in pieces if (overlap := _overlap(piece, record))]
        if overlaps:
            values = _read(index, name, record)
            for view, box in overlaps:
                filled += view.copy_(values[box]).numel()
    if filled != sum(piece.view.numel() for piece in pieces):
        raise Damaged(f"part of {name} is missing")


def _overlap(piece: Piece, record: MegatronChunk) -> tuple[torch.Tensor, tuple[slice, ...]] | None:
    """The part of the piece that the record holds, and where in the record that is."""
    view, box = piece.view, []
    for axis, (mine, theirs) in enumerate(zip(piece.offset, record.offset, strict=True)):
        low, high = max(mine, theirs), min(mine + view.size(axis), theirs + record.shape[axis])
        if low >= high:
            return None
        view = view.narrow(axis, low - mine, high - low)
        box.append(slice(low - theirs, high - theirs))
    return view, tuple(box)


def _read(index: MegatronIndex, name: str, record: MegatronChunk) -> torch.Tensor:
    try:
        with (index.path / record.file).open("rb") as file:
            file.seek(record.start)
            content = file.read(record.length)
    except FileNotFoundError:
        raise Damaged(f"{record.file} is missing") from None
    except OSError as error:
        raise InputError(f"cannot read {index.path / record.file}: {error.strerror}.") from None
    if len(content) < record.length:
        raise Damaged(f"{record.file} is cut short")
    try:
        values: torch.Tensor = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        return (
            (values if record.layer is None else values[record.layer]).detach().view(record.shape)
        )
    except Exception:  # the archive and the pickle inside it each raise their own kinds
        raise Damaged(f"{name} is not readable in {record.file}") from None
