"""What `init_from` names: a checkpoint of ours, or with `megatron:` one of Megatron's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from megatron_bridge.config.values import anchor

MEGATRON = "megatron:"


@dataclass(frozen=True)
class MegatronFolder:
    path: Path

    def __str__(self) -> str:
        return f"{MEGATRON}{self.path}"


def _read(written: object) -> Path | MegatronFolder:
    if isinstance(written, Path | MegatronFolder):
        return written
    if not isinstance(written, str) or written in ("", MEGATRON):
        raise ValueError(f"expected a path or {MEGATRON}PATH, not {written!r}")
    if written.startswith(MEGATRON):
        return MegatronFolder(anchor(written.removeprefix(MEGATRON), written))
    return Path(written)


InitFrom = Annotated[
    Path | MegatronFolder, PlainValidator(_read, json_schema_input_type=str), PlainSerializer(str)
]
