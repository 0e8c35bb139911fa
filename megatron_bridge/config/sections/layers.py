"""The recipe's `model.layers` section: users' classes in place of parts of a layer."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from megatron_bridge.config.references import as_reference
from megatron_bridge.config.sections.base import Section


def _read_part(written: object) -> dict[str, Any]:
    entry = dict(written) if isinstance(written, dict) else {"type": written}
    reference = as_reference(entry.get("type"))
    if not (isinstance(reference, str) and ":" in reference):
        raise ValueError(
            f"expected file.py:Class, or a `type` like that with its options, not {written!r:.200}"
        )
    return entry | {"type": reference}


Part = Annotated[
    dict[str, Any], BeforeValidator(_read_part, json_schema_input_type=str | dict[str, Any])
]


class LayersConfig(Section):
    """Each is `file.py:Class`, or `{type: file.py:Class}` with the class's keyword arguments."""

    mlp: Part | None = None
    """In place of the MLP of every dense layer."""
    attention: Part | None = None
    """In place of self-attention, with its projections."""
    core_attention: Part | None = None
    """In place of the softmax attention between the projections."""
    norm: Part | None = None
    """In place of every norm: in the layers, of the queries and keys, and the final one."""

    def given(self) -> dict[str, dict[str, Any]]:
        return {name: entry for name, entry in self if entry is not None}

    def without_folders(self) -> dict[str, dict[str, Any]]:
        """For comparing two runs, since a file may move."""
        return {name: e | {"type": Path(e["type"]).name} for name, e in self.given().items()}
