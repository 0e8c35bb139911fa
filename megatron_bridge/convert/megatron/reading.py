"""Reads any part of the weights in a Megatron checkpoint, whichever layout wrote them."""

import functools
import io

import torch

from megatron_bridge.checkpoint.manifest import Damaged
from megatron_bridge.checkpoint.reading import fill_from_chunks
from megatron_bridge.convert.megatron.index import MegatronChunk, MegatronIndex
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.errors import InputError


def fill_from_megatron(index: MegatronIndex, name: str, span: Span) -> None:
    """Reads only the chunks that the span overlaps. Not a collective."""
    read = functools.partial(_read, index, name)
    fill_from_chunks(name, span.pieces(), index.weights[name].chunks, read)


def _read(index: MegatronIndex, name: str, chunk: MegatronChunk) -> torch.Tensor:
    try:
        with (index.path / chunk.file).open("rb") as file:
            file.seek(chunk.start)
            content = file.read(chunk.length)
    except FileNotFoundError:
        raise Damaged(f"{chunk.file} is missing") from None
    except OSError as error:
        raise InputError(f"cannot read {index.path / chunk.file}: {error.strerror}.") from None
    if len(content) < chunk.length:
        raise Damaged(f"{chunk.file} is cut short")
    try:
        values: torch.Tensor = torch.load(io.BytesIO(content), "cpu", weights_only=True)
        if chunk.layer is not None:
            values = values[chunk.layer]
        return values.detach().view(chunk.shape)
    except Exception:  # the archive and the pickle inside it each raise their own kinds
        raise Damaged(f"{name} is not readable in {chunk.file}") from None
