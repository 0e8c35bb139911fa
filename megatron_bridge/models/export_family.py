"""Finds the family under whose `model_type` transformers would compute the same as a model."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.model_comparison import differences
from megatron_bridge.errors import InputError
from megatron_bridge.families import hf_config
from megatron_bridge.families.catalog import BUILT_IN
from megatron_bridge.families.spec import Family

_TRAITS = (
    *("normalization", "zero_centered_gamma", "position_embedding_type", "activation"),
    *("gated_linear_unit", "scale_embeddings", "is_encoder", "layers"),
)
# Of a shared expert that only fills a place. Tensor parallelism must be able to divide it.
_EMPTY_EXPERT = 8


def family_to_export(model: ModelConfig) -> tuple[Family, ModelConfig]:
    """The family, and the model as that family sees it: with a shared expert or its gate added."""
    misses: list[tuple[Family, list[str]]] = []
    candidates = _candidates(model)
    for form in _equivalents(model):
        for family in candidates:
            with suppress(KeyError, ValueError):  # its config has no way to say what the model is
                if not (lost := _lost_in(family, form)):
                    return family, form
                misses.append((family, lost))
    reason = ""
    if misses:
        family, lost = min(misses, key=lambda miss: len(miss[1]))
        keys = ", ".join(lost)
        reason = f" with these keys: the nearest, {family.model_type}, differs in {keys}"
    raise InputError(
        f"transformers has no model of the family {model.family}{reason}. "
        "Use the checkpoint as it is, with `eval` or init_from."
    )


def config_of(model: ModelConfig, family: Family, vocab_size: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": model.positions}
    return hf_config.config_for(family, model.explicit_by_layer() | sizes)


def has_gqa(family: Family) -> bool:
    """Without it, a family computes the same with a copy of the keys and values for each head."""
    return any(key.name == "num_query_groups" for key in family.fields.values())


def _equivalents(model: ModelConfig) -> Iterator[ModelConfig]:
    yield model
    if (moe := model.moe) and not moe.shared_expert_gate:
        width = moe.shared_expert_intermediate_size or _EMPTY_EXPERT
        shared = {"shared_expert_gate": True, "shared_expert_intermediate_size": width}
        yield model.model_copy(update={"moe": moe.model_copy(update=shared)})
    if moe and moe.shared_expert_intermediate_size is None:
        shared = {"shared_expert_intermediate_size": moe.ffn_hidden_size or model.ffn_size}
        yield model.model_copy(update={"moe": moe.model_copy(update=shared)})


def _candidates(model: ModelConfig) -> list[Family]:
    own = model.traits
    original = [hf_config.family_of(model.pretrained_config)] if model.pretrained_config else []
    families = {each.name: each for each in (*original, own, *BUILT_IN.values())}
    return [
        each
        for each in families.values()
        if each.model_type and all(getattr(each, name) == getattr(own, name) for name in _TRAITS)
    ]


def _lost_in(family: Family, model: ModelConfig) -> list[str]:
    """The keys that do not survive being written as the family's config.json, and read again."""
    read_again = ModelConfig.of_config(config_of(model, family, vocab_size=1), family)
    lost = differences(model, read_again)
    return [key for key in lost if key != "num_query_groups" or has_gqa(family)]
