"""The recipe's `data` section."""

from collections import Counter
from pathlib import Path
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

from megatron_bridge.config.options import anchor, hub_id_or_path
from megatron_bridge.config.references import absolute_reference
from megatron_bridge.config.sections.base import NonNegative, Positive, Section, Split
from megatron_bridge.config.sections.sources import HUB, SourceConfig, Sources, read_path
from megatron_bridge.config.units import Count, PositiveCount, parse_count
from megatron_bridge.errors import refuse, suggest

BUILT_IN_TOKENIZERS = ("bytes", "esm2")

TooLong = Literal["divide", "truncate", "drop"]

_STRATEGIES = ("weight", "size", "temperature", "even")
_HUB_SPLITS = {"train": "train", "valid": "validation", "test": "test"}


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
    if not isinstance(written, str) or not (written in _STRATEGIES or ":" in written):
        hint = suggest(str(written), [*_STRATEGIES, "file.py:function"])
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
    """`bytes`, `esm2`, or a Hugging Face id or folder. With `model.pretrained` the default is that
    model's, and else for the `esm2` family it is `esm2`."""
    tokenizer_revision: str | None = None
    """A branch, tag or commit of the tokenizer on the hub."""
    train: Sources
    """The source to train on, or a list of them. A plain string is a source's `path`."""
    valid: Sources | None = None
    """The sources of the validation split."""
    test: Sources | None = None
    """The sources of the test split."""
    split: Annotated[tuple[NonNegative, ...], BeforeValidator(_read_shares)] | None = None
    """Cuts validation and test data from the end of each source of `train`, by shares of its
    tokens: `[90, 10]` or `"969,30,1"`."""
    text_field: str = "text"
    """The field of a record that holds its text, messages or token ids. For the `esm2` family the
    default is `sequence`."""
    prompt_field: str | None = None
    """Reads each record as a prompt, from this field, and its completion. No loss is taken on the
    prompt."""
    completion_field: str | None = None
    """Reads each record as a prompt and its completion, which is in this field."""
    chat_template: Annotated[str, BeforeValidator(_read_template)] | None = None
    """How chats are written, in place of the tokenizer's own template: `plain`, `chatml`, a
    `.jinja` file, or another tokenizer. `none` joins prompts and completions as they are."""
    packing: bool = False
    """Put several documents in a sample and keep them apart: attention stays within each, and
    positions restart."""
    whole_documents: bool | None = None
    """Fill samples with whole documents and padding, and not with consecutive tokens. Unset, it is
    true with `packing`, and for chats, FASTA and two-dimensional arrays."""
    too_long: TooLong | None = None
    """What becomes of a whole document that is longer than a sample. Unset, chats are truncated and
    others divided among several samples."""
    mlm_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of tokens that an encoder is asked to predict, above 0 and up to 1."""
    blend: Annotated[str, BeforeValidator(_read_strategy)] | None = None
    """What a source's share of the samples follows: `weight`, `size`, `temperature`, `even` or
    `file.py:function`. Unset, it is the temperature or the weights if those are given, and else the
    size."""
    temperature: Positive | None = None
    """Blends the sources by their size to the power of 1 / `temperature`."""
    fixed_shares: Annotated[
        bool | int,
        PlainValidator(_read_fixed_shares, json_schema_input_type=bool | int),
        PlainSerializer(lambda setting: setting),
    ] = False
    """Round the blend's shares to whole samples of a global batch, so that every batch is alike. A
    number gives that period in samples."""
    shuffle_window: PositiveCount | None = None
    """Shuffle runs of neighbouring samples, and mix about this many samples at a time, from 64
    runs. It is a weaker shuffle, whose reads stay together."""
    shuffle_buffer: PositiveCount = 1000
    """The records that a stream's reader shuffles at a time, up to about 8 MB."""
    readers: PositiveCount = 8
    """The logical readers among which a stream's shards are dealt, at most one a shard."""
    prefetch: Count = 64
    """The steps that a thread reads ahead in one go, up to 4M tokens a rank. With 0 nothing is read
    ahead."""
    workers: Count = 0
    """The processes that read a Python dataset, for each rank and split. With 0 the main thread
    does, and the samples are the same."""
    cache_dir: Path | None = None
    """Where prepared tokens are kept. Unset, it is `megatron-hooks` in `XDG_CACHE_HOME` or
    `~/.cache`."""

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
            entry = source if is_entry else {"path": read_path(source)}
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
