"""The rotary frequencies in a pretrained model's files, read without torch or NumPy.

ESM-2 was trained with them rounded to fp16, and transformers takes them from the files.
"""

import json
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from megatron_bridge.errors import InputError

_LETTERS = {"F64": "d", "F32": "f", "F16": "e", "BF16": "H"}


def read_frequencies(files: Iterable[Path]) -> list[float] | None:
    for path in files:
        try:
            if found := _read(path):
                return found
        except (OSError, ValueError, LookupError, TypeError, struct.error) as error:
            raise InputError(
                f"cannot read {path} ({error}). Fetch it again; a clone needs `git lfs pull`."
            ) from None
    return None


def _read(path: Path) -> list[float] | None:
    """A safetensors file is the length of a JSON header, the header, and the tensors' bytes."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > path.stat().st_size:
            raise ValueError("it is no safetensors file")
        header = json.loads(file.read(length))
        if (key := next((key for key in header if key.endswith(".inv_freq")), None)) is None:
            return None
        (start, stop), dtype = header[key]["data_offsets"], header[key]["dtype"]
        file.seek(start, os.SEEK_CUR)
        values = struct.unpack(
            f"<{header[key]['shape'][0]}{_LETTERS[dtype]}", file.read(stop - start)
        )
    if dtype == "BF16":  # the upper half of an fp32
        return [struct.unpack("<f", struct.pack("<I", each << 16))[0] for each in values]
    return list(values)
