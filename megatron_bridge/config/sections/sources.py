"""A data source: one entry of the recipe's `data.train`, `data.valid` or `data.test`."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from megatron_bridge import limits
from megatron_bridge.config.options import anchor, hub_id_or_path, locate
from megatron_bridge.config.references import absolute_reference
from megatron_bridge.config.sections.base import Section, keys_given
from megatron_bridge.config.units import PositiveCount, parse_count
from megatron_bridge.errors import refuse
from megatron_bridge.storage.urls import store_url

PYTHON_TEXT, CHATS, PREFERENCES = "builtin:python", "builtin:chats", "builtin:preferences"
_BUILT_IN = PYTHON_TEXT, CHATS, PREFERENCES
HUB, GIVEN = "hf:", "python:"

Format = Literal["text", "jsonl", "csv", "fasta", "parquet", "arrow", "megatron", "numpy", "zarr"]
Weight = float | dict[int, float]

_EXTENSIONS = re.compile(r"(\.[a-z]\w*)?(\.(gz|zstd?|bz2|xz|zip))?$", re.IGNORECASE)
_STORE = re.compile(r"(s3|gs|az):/", re.IGNORECASE)
_CODE = re.compile(r".+\.py:\w+")


def read_path(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected a file, a folder, a glob or hf:NAME, not {written!r:.200}")
    text = str(written)
    if text in _BUILT_IN or text.startswith(GIVEN):
        return text
    if text.startswith(HUB):
        name = re.sub(r"^hf:(//(datasets/)?)?", "", text)
        return HUB + hub_id_or_path(locate(name, anchor(".", written)))
    if _STORE.match(text):
        return _read_url(text)
    if scheme := re.match(r"\w+://", text):
        raise ValueError(
            f"cannot read {scheme[0]} addresses. Give local files, hf:NAME, or a URL that starts "
            "with s3://, gs:// or az://"
        )
    if _CODE.fullmatch(text) and isinstance(written, str):
        return absolute_reference(written)
    return str(anchor(written, written))


def _read_url(text: str) -> str:
    url = store_url(text)
    if _CODE.fullmatch(url):
        raise ValueError("code is read from a local file, not a URL. Download it first")
    return url


def read_weight(written: Any) -> Weight:
    pairs = written.items() if isinstance(written, dict) else [(0, written)]
    limits.SCHEDULE.check(len(pairs))
    weights = dict(sorted((parse_count(start), _read_number(each)) for start, each in pairs))
    if min(weights, default=None) != 0:
        raise ValueError("a schedule starts at 0 samples, as in {0: 1, 1M: 3}")
    return weights if isinstance(written, dict) else weights[0]


def _read_number(written: Any) -> float:
    try:
        if not isinstance(written, bool) and 0 <= float(written) < float("inf"):
            return float(written)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"expected a weight of 0 or more, not {written!r:.200}")


class SourceConfig(Section):
    """One dataset of a split. A plain string is short for its `path`."""

    path: Annotated[str, BeforeValidator(read_path)]
    """A file, folder or glob, local or under `s3://`, `gs://` or `az://`; `hf:NAME` for a Hugging
    Face dataset; `file.py:build` for a Python dataset; `python:NAME` for one passed to `Trainer`;
    `builtin:python`, `builtin:chats` or `builtin:preferences`."""
    name: str | None = None
    """The name in metrics: letters, digits, `.`, `_` and `-`. By default it comes from the path."""
    weight: (
        Annotated[
            Weight,
            PlainValidator(read_weight, json_schema_input_type=Weight),
            PlainSerializer(lambda weight: weight),
        ]
        | None
    ) = None
    """The source's weight in the blend (data mixture), 0 or more, or a schedule by samples
    consumed: `{0: 1, 5M: 4}`. For `train` sources only."""
    format: Format | None = None
    """The file format, if the extension does not show it."""
    text_field: str | None = None
    """Overrides `data.text_field` for this source."""
    prompt_field: str | None = None
    """Overrides `data.prompt_field` for this source."""
    completion_field: str | None = None
    """Overrides `data.completion_field` for this source."""
    max_records: PositiveCount | None = None
    """Use only this many records from the start of the source."""
    streaming: bool = False
    """Read and tokenise during training, without preprocessing. For files and `hf:` datasets."""
    subset: str | None = None
    """The configuration (subset) name of an `hf:` dataset."""
    split: str | None = None
    """The split of an `hf:` dataset. By default it is `train`, `validation` or `test`, matching the
    key that lists the source."""
    revision: str | None = None
    """A branch, tag or commit of an `hf:` dataset."""

    @property
    def kind(self) -> Literal["files", "builtin", "hub", "given", "code"]:
        if self.path in _BUILT_IN:
            return "builtin"
        if self.path.startswith(HUB):
            return "hub"
        if self.path.startswith(GIVEN):
            return "given"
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
    """A unique name for each source that is safe in a metric: by default the end of its path."""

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
        if source.name is not None:
            names.append(source.name)
            continue
        ending = path[-2:] if repeats[path[-1]] > 1 else path[-1:]
        name = re.sub(r"[^\w.-]+", "_", "_".join(ending))
        taken[name] += 1
        names.append(name if taken[name] == 1 else f"{name}_{taken[name]}")
    return names
