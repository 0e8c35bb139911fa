"""The entries of the recipe's `data.train`, `data.valid` and `data.test`."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from megatron_bridge.config.options import anchor, hub_id_or_path, locate
from megatron_bridge.config.references import absolute_reference
from megatron_bridge.config.sections.base import Section, keys_given
from megatron_bridge.config.units import PositiveCount, parse_count
from megatron_bridge.errors import refuse

PYTHON_TEXT, CHATS = _BUILT_IN = "builtin:python", "builtin:chats"
HUB, GIVEN = "hf:", "python:"

Format = Literal["text", "jsonl", "csv", "fasta", "parquet", "arrow", "megatron", "numpy", "zarr"]
Weight = float | dict[int, float]

_EXTENSIONS = re.compile(r"(\.[a-z]\w*)?(\.(gz|zstd?|bz2|xz|zip))?$", re.IGNORECASE)
_CODE = re.compile(r".+\.py:\w+")


def read_path(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected a file, a folder, a glob or hf:NAME, not {written!r}")
    text = str(written)
    if text in _BUILT_IN or text.startswith(GIVEN):
        return text
    if text.startswith(HUB):
        name = re.sub(r"^hf:(//(datasets/)?)?", "", text)
        return HUB + hub_id_or_path(locate(name, anchor(".", written)))
    if scheme := re.match(r"\w+://", text):
        raise ValueError(f"cannot read {scheme[0]} addresses. Give local files, or hf:NAME")
    if _CODE.fullmatch(text) and isinstance(written, str):
        return absolute_reference(written)
    return str(anchor(written, written))


def read_weight(written: Any) -> Weight:
    pairs = written.items() if isinstance(written, dict) else [(0, written)]
    weights = dict(sorted((parse_count(start), _read_number(each)) for start, each in pairs))
    if min(weights, default=None) != 0:
        raise ValueError("a schedule starts at 0 samples, as in {0: 1, 1M: 3}")
    return weights if isinstance(written, dict) else weights[0]


def _read_number(written: Any) -> float:
    try:
        if not isinstance(written, bool) and 0 <= float(written) < float("inf"):
            return float(written)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"expected a weight of 0 or more, not {written!r}")


class SourceConfig(Section):
    """Where some of a split's samples come from. A plain string is the `path` alone."""

    path: Annotated[str, BeforeValidator(read_path)]
    """A file, folder or glob; `hf:NAME` for a Hugging Face dataset; `file.py:build` for a Python
    dataset; `python:NAME` for one handed to `Trainer`; `builtin:python` or `builtin:chats`."""
    name: str | None = None
    """What metrics call the source: letters, digits, `.`, `_` and `-`. Unset, it comes from the
    path."""
    weight: (
        Annotated[
            Weight,
            PlainValidator(read_weight, json_schema_input_type=Weight),
            PlainSerializer(lambda weight: weight),
        ]
        | None
    ) = None
    """Its weight in the blend, 0 or more, or a schedule by samples consumed: `{0: 1, 5M: 4}`. Only
    sources of `train` have one."""
    format: Format | None = None
    """The format of its files, where their extension does not tell."""
    text_field: str | None = None
    """In place of `data.text_field`."""
    prompt_field: str | None = None
    """In place of `data.prompt_field`."""
    completion_field: str | None = None
    """In place of `data.completion_field`."""
    max_records: PositiveCount | None = None
    """Take only the first so many records."""
    streaming: bool = False
    """Read it while training, with nothing prepared. Only files and `hf:` datasets stream."""
    subset: str | None = None
    """The configuration of an `hf:` dataset."""
    split: str | None = None
    """The split of an `hf:` dataset. Unset, it is `train`, `validation` or `test`, by where the
    source stands."""
    revision: str | None = None
    """A branch, tag or commit of an `hf:` dataset."""

    @property
    def kind(self) -> Literal["files", "builtin", "hub", "given", "code"]:
        if self.path in _BUILT_IN:
            return "builtin"
        if self.path.startswith((HUB, GIVEN)):
            return "hub" if self.path.startswith(HUB) else "given"
        return "code" if _CODE.fullmatch(self.path) else "files"

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        problems = []
        if self.kind != "hub":
            problems += [
                f"{key} is for Hugging Face datasets, whose path is hf:NAME. Remove it."
                for key in keys_given(self, "subset", "split", "revision")
            ]
        if self.format is not None and self.kind != "files":
            problems.append("format is for files. Remove it.")
        if self.streaming and self.kind not in ("files", "hub"):
            problems.append("streaming is for files and Hugging Face datasets. Remove it.")
        if self.name is not None and not re.fullmatch(r"[\w.-]+", self.name):
            problems.append(f"{self.name!r} cannot name metrics. Use letters, digits, . _ and -.")
        refuse(problems)
        return self


Sources = tuple[SourceConfig, ...]


def source_names(sources: Sources) -> list[str]:
    """Unique, and safe in a metric's name: by default the telling part of each path."""

    def words(source: SourceConfig) -> list[str]:
        path = source.path if source.kind == "files" else source.path.rpartition(":")[2]
        literal = re.split(r"[*?]", _EXTENSIONS.sub("", path))[0].rstrip("-_./")
        *parts, last = PurePosixPath(literal).parts or ("data",)
        return [*(part for part in parts if part != "/"), source.subset or last]

    paths = [words(source) for source in sources]
    repeats = Counter(path[-1] for path in paths)
    taken = Counter(source.name for source in sources)
    names = []
    for source, path in zip(sources, paths, strict=True):
        name = re.sub(r"[^\w.-]+", "_", "_".join(path[-2 if repeats[path[-1]] > 1 else -1 :]))
        taken[name] += source.name is None
        names.append(source.name or (name if taken[name] == 1 else f"{name}_{taken[name]}"))
    return names
