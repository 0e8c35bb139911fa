"""The recipe: everything that a run is made from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from megatron_bridge.config.loading import Overrides, read_values, to_json, to_yaml
from megatron_bridge.config.options import anchor, explain, unwritable_problems
from megatron_bridge.config.sections.base import Section
from megatron_bridge.config.sections.custom_model import read_model
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.loss import Entry, LossConfig, read_entry
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.optimizer_and_lr_schedule import (
    OptimizerConfig,
    SchedulerConfig,
)
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.config.sections.train import NumericChecksConfig, TrainConfig
from megatron_bridge.config.units import Count
from megatron_bridge.errors import RecipeError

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


_SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "data": DataConfig,
    "loss": LossConfig,
    "train": TrainConfig,
    "optimizer": OptimizerConfig,
    "scheduler": SchedulerConfig,
    "parallel": ParallelConfig,
    "numeric_checks": NumericChecksConfig,
}


class Recipe(Section):
    """A checked, immutable recipe, made by `load` or `from_dict`.

    `Trainer` checks it against the hooks, the files and the ranks. Of its sections only the keys
    are public.
    """

    run_dir: Path
    """The run's folder. If it holds a checkpoint, the run resumes from there."""
    seed: Count = 1234
    """Decides the initial weights, the order of the data, masking and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes CUDA where there is a GPU."""
    deterministic: bool = False
    """On CUDA, use only kernels that repeat bit for bit. They are slower."""
    kernels: Literal["auto", "eager", "compiled"] = "auto"
    """`compiled` gives the loss, SwiGLU, the rotation and the norms to `torch.compile`, which on a
    CPU needs a C++ compiler. `auto` is `compiled` on CUDA and `eager` on a CPU. A resume may switch
    it."""
    compile: bool = False
    """Give each whole layer to `torch.compile`, which on a CPU needs a C++ compiler. A resume may
    switch it."""
    init_from: InitFrom | None = None
    """A checkpoint whose weights start this run, a run for its newest, or `megatron:PATH` for one
    of Megatron's. It is not read once the run has a checkpoint of its own."""
    model: SerializeAsAny[ModelConfig]
    """The model's family and sizes, or where to get them."""
    data: DataConfig
    """The sources, and how their documents become samples."""
    loss: LossConfig = Field(default_factory=LossConfig)
    """The terms whose weighted sum is minimised."""
    train: TrainConfig
    """The duration and the batch sizes."""
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    """The optimizer and its peak learning rate."""
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    """How the learning rate rises and falls."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """How the work is split over the ranks."""
    numeric_checks: NumericChecksConfig = Field(default_factory=NumericChecksConfig)
    """Optional reductions across the ranks, which cost nothing while they are off."""
    hooks: dict[str, Entry] = Field(default_factory=dict)
    """The options of each hook, under a built-in's name or under any name with a `type`. `false`
    switches one off."""

    @classmethod
    def load(cls, source: str | Path, overrides: Overrides = ()) -> Self:
        """Read a recipe file, or a bundled recipe by its name.

        `overrides` are `"key=value"` strings, or a mapping from dotted keys to values.
        """
        return cls.from_dict(read_values(source, overrides))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Check nested values. Paths are relative to the working folder.

        A hook, a loss or a function may stand for its entry, if another process could import it.
        """
        try:
            recipe = cls.model_validate(values)
        except ValidationError as error:
            raise RecipeError(*explain(error, cls)) from None
        free = {"hooks": recipe.hooks, "loss.terms": recipe.loss.terms}
        free["model.options"] = getattr(recipe.model, "options", {})
        if problems := [each for key in free for each in unwritable_problems(free[key], key)]:
            raise RecipeError(*problems)
        return recipe

    def to_dict(self) -> dict[str, Any]:
        """JSON values, from which `from_dict` makes an equal recipe."""
        return self.model_dump(mode="json")

    def to_yaml(self) -> str:
        """The text of a file from which `load` makes an equal recipe."""
        return to_yaml(self.to_dict())

    def to_json(self) -> str:
        """The same as JSON, which `load` reads too."""
        return to_json(self.to_dict())

    @field_validator("model", mode="before")
    @classmethod
    def _own_model_has_its_own_keys(cls, written: Any) -> Any:
        return read_model(written)

    @field_validator(*_SECTIONS, "hooks", mode="before")
    @classmethod
    def _empty_section_has_defaults(cls, written: object) -> object:
        return {} if written is None else written

    @field_validator("data", mode="before")
    @classmethod
    def _model_gives_the_tokenizer(cls, written: object, info: ValidationInfo) -> object:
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


def valid_sections(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those sections of a faulty recipe that can still be checked against each other."""
    sections: dict[str, Any] = {}
    for name, schema in _SECTIONS.items():
        with suppress(ValidationError):
            read = read_model if name == "model" else schema.model_validate
            sections[name] = read(values.get(name) or {})
    hooks = values.get("hooks")
    sections["hooks"] = {}
    for name, entry in hooks.items() if isinstance(hooks, dict) else ():
        with suppress(ValueError):
            sections["hooks"][str(name)] = read_entry(entry)
    return sections
