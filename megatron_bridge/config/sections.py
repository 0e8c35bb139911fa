"""The sections of a recipe, each with the checks that need no other section."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from megatron_bridge.config.options import Options
from megatron_bridge.config.units import Count, PositiveCount, parse_count

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Split = Literal["train", "valid", "test"]


class Section(Options):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def given(self, *names: str) -> list[str]:
        """Those of `names` that have a value."""
        return [name for name in names if getattr(self, name) is not None]


def refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError("\n".join(problems))


def _read_batch_size(written: Any) -> int | dict[int, int]:
    pairs = written.items() if isinstance(written, dict) else [(0, written)]
    sizes = dict(sorted((parse_count(start), parse_count(size)) for start, size in pairs))
    if min(sizes, default=None) != 0:
        raise ValueError("a schedule starts at 0 samples, as in {0: 8, 1024: 16}")
    if min(sizes.values()) < 1:
        raise ValueError("a batch holds at least one sample")
    return sizes if isinstance(written, dict) else sizes[0]


DURATIONS = ("train_iters", "train_samples", "train_tokens", "train_epochs")


class TrainConfig(Section):
    train_iters: PositiveCount | None = None
    train_samples: PositiveCount | None = None
    train_tokens: PositiveCount | None = None
    train_epochs: Positive | None = None
    global_batch_size: Annotated[
        int | dict[int, int],
        PlainValidator(_read_batch_size, json_schema_input_type=int | dict[int, int]),
        PlainSerializer(lambda sizes: sizes),
    ]
    micro_batch_size: PositiveCount

    @property
    def batch_sizes(self) -> dict[int, int]:
        """Each global batch size, under the count of samples from which it holds."""
        sizes = self.global_batch_size
        return sizes if isinstance(sizes, dict) else {0: sizes}

    @model_validator(mode="after")
    def _has_one_duration(self) -> Self:
        given = self.given(*DURATIONS)
        if not given:
            raise ValueError(f"give the duration by one of {', '.join(DURATIONS)}.")
        if len(given) > 1:
            raise ValueError(
                f"{' and '.join(given)} each give the duration. Keep one, "
                f"and remove the rest (as an override: train.{given[0]}=null)."
            )
        return self


class ParameterGroup(Section):
    match: str
    lr_mult: NonNegative = 1.0
    weight_decay: NonNegative | None = None


class OptimizerConfig(Section):
    name: Literal["adamw"] = "adamw"
    lr: NonNegative = 4e-4
    min_lr: NonNegative = 0.0
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    clip_grad: NonNegative = 1.0
    groups: tuple[ParameterGroup, ...] = ()

    @model_validator(mode="after")
    def _rate_falls(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower min_lr.")
        return self


STYLE_SPELLINGS = {"wsd": "WSD", "inverse_square_root": "inverse-square-root"}


def read_style(written: object) -> object:
    return STYLE_SPELLINGS.get(written, written) if isinstance(written, str) else written


STRETCHES = ("lr_warmup", "lr_decay", "lr_wsd_decay")


class SchedulerConfig(Section):
    lr_decay_style: Annotated[
        Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"],
        BeforeValidator(read_style),
    ] = "cosine"
    lr_warmup_iters: Count | None = None
    lr_warmup_samples: Count | None = None
    lr_warmup_fraction: Probability | None = None
    lr_decay_iters: PositiveCount | None = None
    lr_decay_samples: PositiveCount | None = None
    lr_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    lr_wsd_decay_iters: PositiveCount | None = None
    lr_wsd_decay_samples: PositiveCount | None = None
    lr_wsd_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"

    def given_in(self, unit: Literal["iters", "samples"]) -> list[str]:
        return self.given(*(f"{stretch}_{unit}" for stretch in STRETCHES))

    def given_for(self, stretch: str) -> list[str]:
        return self.given(*(f"{stretch}_{unit}" for unit in ("iters", "samples", "fraction")))

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        problems = [
            f"{' and '.join(given)} give the same length. Keep one, and set the rest to null."
            for stretch in STRETCHES
            if len(given := self.given_for(stretch)) > 1
        ]
        iters, samples = self.given_in("iters"), self.given_in("samples")
        if iters and samples and not problems:
            problems.append(
                f"{iters[0]} counts iterations but {samples[0]} counts samples. Use one unit."
            )
        wsd = self.given_for("lr_wsd_decay")
        if self.lr_decay_style == "WSD" and not wsd:
            problems.append(
                "WSD needs the length of its final decay. "
                "Set lr_wsd_decay_iters, lr_wsd_decay_samples or lr_wsd_decay_fraction."
            )
        if self.lr_decay_style != "WSD" and wsd:
            problems.append(f"{wsd[0]} needs lr_decay_style: WSD. Set that, or remove it.")
        refuse(problems)
        return self


class ParallelConfig(Section):
    tp: PositiveCount = 1
    pp: PositiveCount = 1
    vpp: PositiveCount = 1
    layers_per_chunk: tuple[Count, ...] | None = None
    cp: PositiveCount = 1
    ep: PositiveCount = 1
    sequence_parallel: bool = False
    shard: Literal["none", "optimizer", "gradients", "parameters"] = "optimizer"
    overlap_grad_reduce: bool | None = None
    overlap_param_gather: bool | None = None
    grad_reduce_in_fp32: bool = True
    distributed_timeout_minutes: Positive = 30.0

    @property
    def replica_size(self) -> int:
        """How many ranks work on one microbatch."""
        return self.tp * self.cp * self.pp

    @property
    def fewest_ranks(self) -> int:
        """Any multiple of it will do. Experts are spread over the ranks of `cp` and of dp."""
        return self.tp * math.lcm(self.cp, self.ep) * self.pp

    def chunk_layers(self, num_layers: int) -> list[range]:
        """The layers of each chunk, in the model's order. Chunk `i` is on stage `i % pp`."""
        chunks = self.pp * self.vpp
        counts = self.layers_per_chunk or [num_layers // chunks] * chunks
        return list(
            itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0)))
        )

    @property
    def uses_fsdp(self) -> bool:
        return self.shard in ("gradients", "parameters")

    @property
    def gathers_weights_late(self) -> bool:
        """Whether a rank has current weights only during a pass."""
        return self.shard == "parameters" or bool(self.overlap_param_gather)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        refuse(list(self._problems()))
        return self

    def _problems(self) -> Iterator[str]:
        if self.vpp > 1 and self.pp == 1:
            yield f"vpp ({self.vpp}) needs a pipeline. Set pp to 2 or more, or vpp to 1."
        counts, chunks = self.layers_per_chunk, self.pp * self.vpp
        if counts is not None and (len(counts) != chunks or 0 in counts[:-1]):
            yield (
                f"layers_per_chunk needs a count for each of the {chunks} chunks (pp x vpp), and "
                "only the last may be 0. Change it, or set it to null."
            )
        if self.uses_fsdp and self.pp > 1:
            yield (
                f"shard: {self.shard} sends data for every microbatch, so it does not go with a "
                "pipeline. Set pp to 1, or shard to optimizer."
            )
        if self.uses_fsdp and self.overlap_grad_reduce is False:
            yield f"shard: {self.shard} always overlaps. Remove overlap_grad_reduce."
        if self.shard == "parameters" and self.overlap_param_gather is False:
            yield "shard: parameters always overlaps. Remove overlap_param_gather."
        if self.shard == "none" and self.overlap_param_gather:
            yield "shard: none gathers no parameters. Remove overlap_param_gather."
        if self.overlap_param_gather and self.overlap_grad_reduce is False:
            yield "overlap_param_gather needs overlap_grad_reduce. Remove one of them."


class NumericChecksConfig(Section):
    num_zeros: bool = False
    params_norm: bool = False
    replica_hash_every: PositiveCount | None = None
