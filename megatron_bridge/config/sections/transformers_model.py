"""The `model` section of a causal language model that trains as transformers' own module."""

from collections.abc import Iterator
from typing import Any, Literal

from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.inheritance import read_pretrained, read_revision
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.families import hf_config
from megatron_bridge.families.catalog import TRANSFORMERS, family_of_type

AS_A_MODULE = "as transformers' own module, with no tensor or pipeline parallelism"

_KEYS = (
    *("family", "pretrained", "pretrained_revision", "pretrained_config", "load_weights"),
    *("options", "trust_code", "seq_length", "vocab_size", "dropout", "recompute_granularity"),
)
CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len")


class TransformersModelConfig(CustomModelConfig):
    """The sizes are in `pretrained_config`, which here is the whole config.json."""

    family: Literal["transformers"]
    """Implied by a `pretrained` model that no family imports."""
    trust_code: bool = False
    """For `family: transformers`: run the code that comes with `pretrained`, if transformers has
    none for it. `--trust-code` sets it."""

    @property
    def text_config(self) -> dict[str, Any]:
        return _text_fields(self.pretrained_config or {}) | self.options

    @property
    def pretrained_vocab_size(self) -> int | None:
        return self.text_config.get("vocab_size")

    def explicit(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _KEYS if key != "trust_code"}

    def problems(self, parallel: ParallelConfig | None) -> Iterator[str]:
        subject = f"{self.pretrained} trains as transformers' own module"
        for key in sorted(self.model_fields_set - {*_KEYS}):
            yield (
                f"model.{key}: {subject}, which does not read this key. Remove it. To change a "
                "field of its config.json, set model.options.FIELD."
            )
        if self.recompute_granularity == "selective":
            yield f"model.recompute_granularity: {subject}, with whole layers only. Set it to full."
        for key in ("tp", "pp", "cp", "ep", "layers_per_chunk", "sequence_parallel"):
            if parallel and getattr(parallel, key) != ParallelConfig.model_fields[key].default:
                yield f"parallel.{key}: {subject}, which is only data-parallel. Remove it."
        if parallel and parallel.overlap_param_gather and not parallel.uses_fsdp:
            yield f"parallel.overlap_param_gather: {subject}, so this needs ZeRO-2. Remove it."

    @classmethod
    def _with_inherited_keys(cls, written: dict[str, Any]) -> dict[str, Any]:
        if written.get("pretrained") is None:
            raise ValueError(f"family: {TRANSFORMERS} needs a model. Set model.pretrained.")
        config, commit = _config_of(written)
        if (
            config.get("quantization_config") is not None
            and written.get("load_weights") is not False
        ):
            raise ValueError(f"{written['pretrained']}: {hf_config.QUANTISED}")
        values = {key: value for key, value in written.items() if value is not None}
        options = values.get("options")
        text = _text_fields(config) | (options if isinstance(options, dict) else {})
        context = next((text[field] for field in CONTEXT_FIELDS if field in text), None)
        usual = {"seq_length": hf_config.default_seq_length(context)}
        if "vocab_size" in text:
            usual["vocab_size"] = text["vocab_size"]
        pinned = {
            "family": TRANSFORMERS,
            "pretrained_revision": commit,
            "pretrained_config": config,
        }
        return usual | values | pinned

    def _contradictions(self) -> Iterator[str]:
        stated = self.pretrained_vocab_size
        if self.load_weights and stated and (self.vocab_size or stated) < stated:
            yield f"vocab_size is {self.vocab_size}, but {self.pretrained} has {stated}. Remove it."


def read_model(written: Any) -> ModelConfig:
    """Validate the `model` section as the kind of model that it describes."""
    family = written.get("family") if isinstance(written, dict) else None
    if family == TRANSFORMERS or (family is None and _has_no_family(written)):
        return TransformersModelConfig.model_validate(written)
    if isinstance(written, dict) and isinstance(written.get("trust_code"), bool):
        # It is a permission, which a model without code from the hub has no use for.
        written = {key: value for key, value in written.items() if key != "trust_code"}
    is_custom = callable(family) or (isinstance(family, str) and ":" in family)
    return (CustomModelConfig if is_custom else ModelConfig).model_validate(written or {})


def _has_no_family(written: Any) -> bool:
    if not (isinstance(written, dict) and written.get("pretrained") is not None):
        return False
    try:
        config, _ = _config_of(written)
        return family_of_type(config.get("model_type")) is None
    except ValueError:  # `ModelConfig` reports it
        return False


def _config_of(written: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    revision = read_revision(written.get("pretrained_revision"))
    name, stored = read_pretrained(written["pretrained"]), written.get("pretrained_config")
    return hf_config.whole_config(name, revision, stored)


def _text_fields(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config
