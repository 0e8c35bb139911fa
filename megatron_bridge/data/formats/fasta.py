"""FASTA: each sequence is a document, in upper case and without its header."""

import re
from collections.abc import Iterator
from pathlib import Path

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import DataRecord, numbered_lines, too_long
from megatron_bridge.errors import InputError
from megatron_bridge.storage.text import open_text

_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.\-]")


def read_fasta(path: Path) -> Iterator[DataRecord]:
    where, sequence = "", bytearray()
    with open_text(path) as file:
        for number, line in numbered_lines(path, file):
            line = line.lstrip("\ufeff").strip()  # concatenated files have byte-order marks inside
            if line.startswith(">"):
                yield from _unless_empty(sequence, where)
                where, sequence = f"{path}, line {number}", bytearray()
            elif residues := "".join(line.partition(";")[0].split()):
                if not where:
                    raise InputError(
                        f"{path}, line {number}: this comes before any header. "
                        "Start each sequence with a line such as >name."
                    )
                if stray := _NOT_A_RESIDUE.search(residues):
                    raise InputError(
                        f"{path}, line {number}: a sequence cannot hold {stray[0]!r}. "
                        "Leave only letters, *, - and ., and give each >header its own line."
                    )
                sequence += residues.encode()
                if len(sequence) > base.MAX_RECORD_CHARACTERS:
                    raise too_long(where)
    yield from _unless_empty(sequence, where)


def _unless_empty(sequence: bytearray, where: str) -> Iterator[DataRecord]:
    if text := sequence.rstrip(b"*").upper().decode():
        yield DataRecord(text, where)
