"""`Recipe`, the whole configuration of a run, and its top-level keys."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from megatron_bridge import limits
from megatron_bridge.config.loading import (
    Overrides,
    overridden_keys,
    read_values,
    repeatable,
    take_secrets,
    to_json,
    to_yaml,
)
from megatron_bridge.config.options import anchor, explain, unwritable_problems
from megatron_bridge.config.secret_references import (
    Place,
    Secret,
    references_in,
    replaced,
    value_at,
)
from megatron_bridge.config.secrets import masked
from megatron_bridge.config.sections.base import Section
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.loss import Entry, LossConfig, read_entry
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.optimizer import OptimizerConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.config.sections.scheduler import SchedulerConfig
from megatron_bridge.config.sections.train import NumericChecksConfig, TrainConfig
from megatron_bridge.config.sections.transformers_model import read_model
from megatron_bridge.config.units import Seed
from megatron_bridge.errors import RecipeError
from megatron_bridge.storage.locations import Location, RemotePath, locate, parts_of
from megatron_bridge.storage.urls import is_url

MEGATRON = "megatron:"


@dataclass(frozen=True)
class MegatronFolder:
    """`init_from: megatron:PATH`, which names a Megatron checkpoint."""

    path: Path

    def __str__(self) -> str:
        return f"{MEGATRON}{self.path}"


def _read_location(written: object) -> Location:
    if not isinstance(written, str | Path | RemotePath) or written == "":
        raise ValueError(f"expected a path or a URL, not {written!r}")
    return (
        location
        if isinstance(location := locate(written), RemotePath)
        else anchor(location, written)
    )


def _read_remote_dir(written: object) -> RemotePath:
    if not is_url(written):
        raise ValueError(f"expected a URL such as s3://bucket/run, not {written!r}")
    if not isinstance(location := _read_location(written), RemotePath) or parts_of(location):
        raise ValueError("expected a run's URL, not a checkpoint's")
    return location


StartingPoint = Location | MegatronFolder | tuple[Location, ...]


def _read_init_from(written: object) -> StartingPoint:
    if isinstance(written, list | tuple):
        if not written:
            raise ValueError("the list is empty. Name the checkpoints to average, or write null")
        if any(str(each).startswith(MEGATRON) for each in written):
            raise ValueError("a checkpoint of Megatron's cannot be averaged. Give it alone")
        return tuple(map(_read_location, written))
    if isinstance(written, Path | RemotePath | MegatronFolder):
        return written if isinstance(written, MegatronFolder) else _read_location(written)
    if not isinstance(written, str) or written in ("", MEGATRON):
        raise ValueError(f"expected a path or {MEGATRON}PATH, not {written!r}")
    if written.startswith(MEGATRON):
        return MegatronFolder(anchor(written.removeprefix(MEGATRON), written))
    return _read_location(written)


def _write_init_from(start: StartingPoint) -> str | list[str]:
    return list(map(str, start)) if isinstance(start, tuple) else str(start)


RunOrCheckpoint = Annotated[
    Location, PlainValidator(_read_location, json_schema_input_type=str), PlainSerializer(str)
]
RemoteDir = Annotated[
    RemotePath, PlainValidator(_read_remote_dir, json_schema_input_type=str), PlainSerializer(str)
]
InitFrom = Annotated[
    StartingPoint,
    PlainValidator(_read_init_from, json_schema_input_type=str | list[str]),
    PlainSerializer(_write_init_from),
]


_SECTIONS = "model", "data", "loss", "train", "optimizer", "scheduler", "parallel", "numeric_checks"


@dataclass(frozen=True)
class _Keys:
    keys: frozenset[str] = field(default=frozenset(), compare=False)


class Recipe(Section):
    """A run's validated, immutable configuration. Create one with `load` or `from_dict`.

    `Trainer` then checks it against the hooks, the data files and the number of ranks. The keys of
    its sections are public; the sections' classes and methods are not.
    """

    run_dir: Path
    """The run's output folder. If it holds a checkpoint, the run resumes from the newest."""
    remote_dir: RemoteDir | None = None
    """The run's home in an object store, such as `s3://bucket/run`. Its checkpoints, metrics and
    status live there, and `run_dir` is local scratch that the nodes need not share."""
    seed: Seed = 1234
    """The random seed for weight initialisation, data order, MLM masking and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device type to train on. `auto` uses CUDA if there is a GPU."""
    deterministic: bool = False
    """On CUDA, use only kernels that are reproducible bit for bit. They are slower."""
    kernels: Literal["auto", "eager", "compiled"] = "auto"
    """`compiled` fuses the loss, SwiGLU, RoPE and norms with `torch.compile` (on a CPU it needs a
    C++ compiler). `auto` is `compiled` on CUDA and `eager` on a CPU. It may change on resume."""
    compile: bool = False
    """Compile each whole transformer layer with `torch.compile`, which on a CPU needs a C++
    compiler. It may change on resume."""
    init_from: InitFrom | None = None
    """The initial weights: a checkpoint, a run folder (its newest checkpoint), or `megatron:PATH`
    for a Megatron checkpoint. A list of checkpoints is averaged. It is not read once the run has
    its own checkpoint."""
    branch_from: RunOrCheckpoint | None = None
    """A checkpoint, or a run folder (its newest checkpoint), to go on from in this new run, with
    its optimizer state, counters and position in the data. Sources, `seq_length` and the optimizer
    may change. It is not read once the run has its own checkpoint."""
    model: Annotated[SerializeAsAny[ModelConfig], BeforeValidator(read_model)]
    """The architecture or the pretrained model, with MoE and activation checkpointing."""
    data: DataConfig
    """The datasets, the tokenizer, blending, sequence packing and chat templates for SFT."""
    loss: LossConfig = Field(default_factory=LossConfig)
    """The loss terms. Training minimises their weighted sum."""
    train: TrainConfig
    """The duration and the batch sizes, which determine gradient accumulation."""
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    """The optimizer, the peak learning rate, weight decay and gradient clipping."""
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    """The learning-rate schedule: warm-up and decay."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """Tensor, pipeline, context and expert parallelism, and ZeRO-1/2/3 (FSDP) sharding."""
    numeric_checks: NumericChecksConfig = Field(default_factory=NumericChecksConfig)
    """Checks of the weights and gradients. They cost nothing while they are off."""
    hooks: dict[str, Entry] = Field(default_factory=dict)
    """Each hook's options, under a built-in hook's name or under any name with a `type`. `false`
    turns a hook off."""

    _secrets: dict[Place, Secret] = PrivateAttr(default_factory=dict)
    _overridden: _Keys = PrivateAttr(default_factory=_Keys)

    @property
    def overridden(self) -> frozenset[str]:
        """The dotted keys that the overrides of `load` set. Equal recipes may differ in this."""
        return self._overridden.keys

    @classmethod
    def load(cls, source: str | Path, overrides: Overrides = ()) -> Self:
        """Read a recipe file, or a bundled recipe by its name.

        `overrides` are `"key=value"` strings, or a mapping from dotted keys to values.
        """
        overrides = repeatable(overrides)
        recipe = cls.from_dict(read_values(source, overrides))
        note_overrides(recipe, overrides)
        return recipe

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Validate a nested mapping. Paths are relative to the working directory.

        A hook, a loss or a function may be given as a Python object, if another process can import
        it. An option that is a secret's reference, `${oc.env:NAME}`, is resolved.
        """
        limits.check_structure(values)
        values, secrets = take_secrets(values)
        try:
            recipe = cls.model_validate(values)
        except ValidationError as error:
            raise RecipeError(*map(masked, explain(error, cls))) from None
        untyped = {
            "hooks": recipe.hooks,
            "loss.terms": recipe.loss.terms,
            "model.options": getattr(recipe.model, "options", {}),
            "model.layers": recipe.model.layers.given() if recipe.model.layers else {},
        }
        problems = [each for key in untyped for each in unwritable_problems(untyped[key], key)]
        if problems:
            raise RecipeError(*map(masked, problems))
        recipe._secrets = secrets
        return recipe

    def to_dict(self) -> dict[str, Any]:
        """The recipe as JSON values, which `from_dict` reads back as an equal recipe.

        A secret is its reference, here and in `to_yaml` and `to_json`.
        """
        values: dict[str, Any] = replaced(self.model_dump(mode="json"), secret_references(self))
        return values

    def to_yaml(self) -> str:
        """The recipe as YAML text, which `load` reads back as an equal recipe."""
        return to_yaml(self.to_dict(), secret_references(self))

    def to_json(self) -> str:
        """The recipe as JSON text, which `load` also reads."""
        return to_json(self.to_dict(), secret_references(self))

    @field_validator(*_SECTIONS, "hooks", mode="before")
    @classmethod
    def _empty_section_has_defaults(cls, written: object) -> object:
        return {} if written is None else written

    @field_validator("data", mode="before")
    @classmethod
    def _default_tokenizer_from_model(cls, written: object, info: ValidationInfo) -> object:
        model = info.data.get("model")
        if model is None or not (model.pretrained or model.is_encoder):
            return written
        if isinstance(written, DataConfig):
            written = {key: getattr(written, key) for key in written.model_fields_set}
        if isinstance(written, dict) and model.is_encoder:
            written = {"text_field": "sequence"} | written
        if not isinstance(written, dict) or written.get("tokenizer") is not None:
            return written
        revision = written.get("tokenizer_revision") or model.pretrained_revision
        return written | {"tokenizer": model.pretrained or "esm2", "tokenizer_revision": revision}


def home_of(recipe: Recipe) -> Location:
    """Where the run's checkpoints and records are, as they stand now."""
    return locate(recipe.remote_dir or recipe.run_dir)


def home_key(recipe: Recipe) -> str:
    """The key that a user changes to get another run."""
    return "remote_dir" if recipe.remote_dir else "run_dir"


def starting_checkpoints(start: StartingPoint | None) -> tuple[Location, ...]:
    """The runs or checkpoints of ours that an `init_from` names."""
    if start is None or isinstance(start, MegatronFolder):
        return ()
    return start if isinstance(start, tuple) else (start,)


def microbatch_rows(recipe: Recipe) -> int:
    return recipe.train.micro_batch_size * recipe.data.rows_per_sample


def tokens_per_sample(recipe: Recipe) -> int:
    """With the padding."""
    return recipe.model.seq_length * recipe.data.rows_per_sample


def note_overrides(recipe: Recipe, overrides: Overrides) -> None:
    recipe._overridden = _Keys(frozenset(overridden_keys(overrides)))


def secret_references(recipe: Recipe) -> dict[Place, str]:
    return {place: secret.reference for place, secret in recipe._secrets.items()}


def with_references_of(recipe: Recipe, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Stored values, to compare with `recipe`. The first release stored a secret's value."""
    known = references_in(stored)
    references = {
        place: secret.reference
        for place, secret in recipe._secrets.items()
        if place not in known and (value_at(stored, place) is not None or secret.value is None)
    }
    return dict(replaced(stored, references))


def valid_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    """The valid sections of an invalid recipe, so that they can still be cross-checked."""
    values, _ = take_secrets(values)
    sections: dict[str, Any] = {}
    for name in _SECTIONS:
        schema: Any = Recipe.model_fields[name].annotation
        with suppress(ValidationError):
            read = read_model if name == "model" else schema.model_validate
            sections[name] = read(values.get(name) or {})
    hooks = values.get("hooks")
    sections["hooks"] = {}
    if isinstance(hooks, dict):
        for name, entry in hooks.items():
            with suppress(ValueError):
                sections["hooks"][str(name)] = read_entry(entry)
    return sections
