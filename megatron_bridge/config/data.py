"""The recipe's `data` section."""

import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from megatron_bridge.config.errors import suggest
from megatron_bridge.config.imports import absolute_reference
from megatron_bridge.config.sections import NonNegative, Positive, Section, Split, refuse
from megatron_bridge.config.units import Count, PositiveCount, parse_count
from megatron_bridge.config.values import anchor, hub_id_or_path, locate

PYTHON_TEXT, CHATS = BUILT_IN = "builtin:python", "builtin:chats"
BUILT_IN_TOKENIZERS = ("bytes", "esm2")
HUB, GIVEN = "hf:", "python:"
STRATEGIES = ("weight", "size", "temperature", "even")

Format = Literal["text", "jsonl", "csv", "fasta", "parquet", "arrow", "megatron", "numpy", "zarr"]
TooLong = Literal["divide", "truncate", "drop"]
Weight = float | dict[int, float]

_HUB_SPLITS = {"train": "train", "valid": "validation", "test": "test"}
_EXTENSIONS = re.compile(r"(\.[a-z]\w*)?(\.(gz|zstd?|bz2|xz|zip))?$", re.IGNORECASE)
_CODE = re.compile(r".+\.py:\w+")


def _read_path(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected a file, a folder, a glob or hf:NAME, not {written!r}")
    text = str(written)
    if text in BUILT_IN or text.startswith(GIVEN):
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

    path: Annotated[str, BeforeValidator(_read_path)]
    name: str | None = None
    weight: (
        Annotated[
            Weight,
            PlainValidator(read_weight, json_schema_input_type=Weight),
            PlainSerializer(lambda weight: weight),
        ]
        | None
    ) = None
    format: Format | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    max_records: PositiveCount | None = None
    streaming: bool = False
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    @property
    def kind(self) -> Literal["files", "builtin", "hub", "given", "code"]:
        if self.path in BUILT_IN:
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
                for key in self.given("subset", "split", "revision")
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


def _read_tokenizer(written: object) -> str:
    if not isinstance(written, str | Path) or written == "":
        raise ValueError(f"expected bytes, esm2, a Hugging Face id or a folder, not {written!r}")
    return str(written) if written in BUILT_IN_TOKENIZERS else hub_id_or_path(written)


def _read_template(written: object) -> str:
    if not isinstance(written, str | Path) or written == "" or "{" in str(written):
        raise ValueError("expected none, plain, chatml, a .jinja file, or a tokenizer")
    if str(written).lower().endswith((".jinja", ".jinja2", ".j2")):
        return str(anchor(written, written))
    return str(written) if written in ("none", "plain", "chatml") else hub_id_or_path(written)


def _read_strategy(written: object) -> str:
    if not isinstance(written, str) or not (written in STRATEGIES or ":" in written):
        hint = suggest(str(written), [*STRATEGIES, "file.py:function"])
        raise ValueError(f"{written!r} is no way to blend. {hint}")
    return absolute_reference(written)


def _read_shares(written: object) -> object:
    return written.split(",") if isinstance(written, str) else written  # Megatron's "90,5,5"


def _read_fixed_shares(written: object) -> bool | int:
    if not isinstance(written, bool) and parse_count(written) < 1:
        raise ValueError(f"expected true, false or a number of samples, not {written!r}")
    return written if isinstance(written, bool) else parse_count(written)


class DataConfig(Section):
    tokenizer: Annotated[str, BeforeValidator(_read_tokenizer)] = "bytes"
    tokenizer_revision: str | None = None
    train: Sources
    valid: Sources | None = None
    test: Sources | None = None
    split: Annotated[tuple[NonNegative, ...], BeforeValidator(_read_shares)] | None = None
    text_field: str = "text"
    prompt_field: str | None = None
    completion_field: str | None = None
    chat_template: Annotated[str, BeforeValidator(_read_template)] | None = None
    packing: bool = False
    whole_documents: bool | None = None
    too_long: TooLong | None = None
    mlm_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of tokens that an encoder is asked to predict."""
    blend: Annotated[str, BeforeValidator(_read_strategy)] | None = None
    temperature: Positive | None = None
    fixed_shares: Annotated[
        bool | int,
        PlainValidator(_read_fixed_shares, json_schema_input_type=bool | int),
        PlainSerializer(lambda setting: setting),
    ] = False
    shuffle_window: PositiveCount | None = None
    shuffle_buffer: PositiveCount = 1000
    readers: PositiveCount = 8
    prefetch: Count = 64
    workers: Count = 0
    cache_dir: Path | None = None

    @property
    def sources(self) -> dict[Split, Sources]:
        """The sources that are named, by split."""
        named: dict[Split, Sources | None] = {
            "train": self.train,
            "valid": self.valid,
            "test": self.test,
        }
        return {split: sources for split, sources in named.items() if sources is not None}

    @property
    def shares(self) -> dict[Split, float]:
        """The splits that are cut from each source of `train`, in order, with their weights."""
        names: tuple[Split, ...] = ("train", "valid", "test")
        return {
            name: share for name, share in zip(names, self.split or (1,), strict=False) if share
        }

    @property
    def strategy(self) -> str:
        """`blend`, or the one that the other settings imply."""
        if self.blend is not None or self.temperature is not None:
            return self.blend or "temperature"
        return "size" if all(source.weight is None for source in self.train) else "weight"

    def has(self, split: Split) -> bool:
        return split in self.sources or split in self.shares

    def key_of(self, split: Split, index: int) -> str:
        """Where a source stands in the recipe."""
        return f"data.{split}" + f".{index}" * (len(self.sources[split]) > 1)

    @field_validator(
        "train", "valid", "test", mode="before", json_schema_input_type=str | SourceConfig | Any
    )
    @classmethod
    def _as_list(cls, written: Any, info: ValidationInfo) -> Any:
        def expand(source: Any) -> Any:
            is_entry = isinstance(source, dict | SourceConfig)
            entry = source if is_entry else {"path": _read_path(source)}
            if isinstance(entry, dict) and str(entry.get("path")).startswith(HUB):
                return entry | {"split": entry.get("split") or _HUB_SPLITS[str(info.field_name)]}
            return entry

        if written is None:
            return None
        if written in ([], ()):
            raise ValueError("expected at least one source")
        return tuple(map(expand, written if isinstance(written, list | tuple) else [written]))

    @field_serializer("train", "valid", "test")
    def _as_written(self, sources: Sources | None) -> Any:
        entries = [each.model_dump(mode="json", exclude_defaults=True) for each in sources or ()]
        short = [entry["path"] if len(entry) == 1 else entry for entry in entries]
        return short[0] if len(short) == 1 else short or None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.split is not None and (len(self.split) not in (2, 3) or self.split[0] == 0):
            raise ValueError(
                "split takes the shares of train, valid and (optionally) test, such as [90, 10]. "
                "The first must be above 0."
            )
        problems = [
            f"both {name} and split give the {name} data. Set one of them to null."
            for name in self.shares
            if name != "train" and name in self.sources
        ]
        for split, sources in self.sources.items():
            names = Counter(source.name for source in sources if source.name)
            problems += [
                f"{split} has {count} sources named {name}. Rename one."
                for name, count in names.items()
                if count > 1
            ]
            if split != "train" and any(source.weight is not None for source in sources):
                problems.append(f"an evaluation counts each sample once. Remove {split}'s weights.")
        refuse(problems + self._blend_problems())
        return self

    def _blend_problems(self) -> list[str]:
        problems, strategy = [], self.strategy
        unweighted = [source.path for source in self.train if source.weight is None]
        if strategy == "weight" and unweighted:
            problems.append(f"{unweighted[0]} has no weight. Give every source of train one.")
        if strategy == "even" and len(unweighted) < len(self.train):
            problems.append("blend: even takes no weights. Remove them, or set blend to weight.")
        if strategy == "temperature" and self.temperature is None:
            problems.append("blend: temperature needs a temperature, such as 2.")
        if strategy != "temperature" and self.temperature is not None:
            problems.append("temperature needs blend: temperature. Set that, or remove it.")
        return problems
