"""The JSON Schema of a recipe file, for completion and validation in editors.

It finds wrong keys and types. No key is required, since a `base` or an override may supply it.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import core_schema

from megatron_bridge import entry_points
from megatron_bridge.config.descriptions import attribute_docstrings
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.optimizer import ADAMW, MUON, read_optimizer_name
from megatron_bridge.config.sections.scheduler import STYLE_SPELLINGS, STYLES, read_style
from megatron_bridge.config.sections.sources import SourceConfig
from megatron_bridge.config.units import NUMBER
from megatron_bridge.families import catalog

Schema = dict[str, Any]

_NUMBER = NUMBER.replace("?P<number>", "")
_COUNT = f"^{_NUMBER}[kKMBT]?$"
_DEFERRED: Schema = {"type": "string", "pattern": r"^\?\?\?$|\$\{"}
_REFERENCE: Schema = {"type": "string", "pattern": ":"}
_ANNOTATIONS = ("description", "default")


def recipe_schema(
    named_hooks: Mapping[str, type[BaseModel]], terms: Mapping[str, type[BaseModel]]
) -> Schema:
    """The arguments map recipe keys to the hooks and loss terms that need no `type`."""
    models: list[type[BaseModel]] = [Recipe, SourceConfig, *named_hooks.values(), *terms.values()]
    references, top = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_AsWritten
    )
    definitions = top["$defs"]
    source = _either({"type": "string"}, references[SourceConfig, "validation"])
    sources = _either(source, {"type": "array", "items": source, "minItems": 1})
    unset = _either(sources, {"type": "null"})
    definitions["DataConfig"]["properties"] |= {"train": sources, "valid": unset, "test": unset}

    own_hook = {"type": "object", "required": ["type"], "properties": {"type": {"type": "string"}}}
    switch = {"type": ["boolean", "null"]}

    def entries(kinds: Mapping[str, type[BaseModel]]) -> dict[str, Schema]:
        return {
            name: _or_deferred(
                _either(references[kind, "validation"], own_hook, switch)
                | {"description": inspect.getdoc(kind) or name}
            )
            for name, kind in kinds.items()
        }

    definitions["LossConfig"]["properties"]["terms"] = {
        "type": "object",
        "properties": entries(terms),
        "additionalProperties": _either({"type": "object"}, switch),
    }
    model_keys = definitions["ModelConfig"]["properties"]
    families = {"enum": [*catalog.BUILT_IN, *entry_points.installed(catalog.GROUP)]}
    named = _either(families, {"const": catalog.TRANSFORMERS}, _REFERENCE)
    model_keys["family"] = named | {"description": model_keys["family"].get("description", "")}
    model_keys["options"] = {
        "type": "object",
        "description": "For a custom model or transformers' module.",
    }
    model_keys["base_family"] = _either(families, {"type": "null"}) | {
        "description": "The family that `context.megatron` describes."
    }
    model_keys["trust_code"] = {
        "type": "boolean",
        "description": "Run the pretrained model's code.",
    }
    recipe = definitions.pop("Recipe")
    keys = recipe["properties"]
    keys["hooks"] = {
        "type": ["object", "null"],
        "description": "Each key is a name from `megatron-hooks hooks`, or any with a `type`.",
        "properties": entries(named_hooks),
        "additionalProperties": _either({"type": "object"}, switch, _DEFERRED),
    }
    keys["base"] = {"type": "string", "description": "A file or a bundled recipe to start from."}
    for name, key in keys.items():
        if "$ref" in key:  # a section may be left empty
            keys[name] = _either(key, {"type": "null"})
    for model in (recipe, *definitions.values()):
        properties = model.get("properties", {})
        properties |= {name: _or_deferred(each) for name, each in properties.items()}
    named_or_typed = {
        "properties": dict.fromkeys(named_hooks, True),
        "additionalProperties": _either(own_hook, {"const": False}, _DEFERRED),
    }
    return {
        "$schema": _AsWritten.schema_dialect,
        **recipe,
        "description": "A recipe of megatron-hooks.",
        # A base may have given a hook its `type`.
        "if": {"required": ["base"]},
        "else": {"properties": {"hooks": named_or_typed}},
        "$defs": definitions,
    }


class _AsWritten(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def int_schema(self, schema: core_schema.IntSchema) -> Schema:
        return _either(super().int_schema(schema), {"type": "string", "pattern": _COUNT})

    def float_schema(self, schema: core_schema.FloatSchema) -> Schema:
        # YAML 1.1 parses 1e-3 as a string.
        return _either(super().float_schema(schema), {"type": "string", "pattern": f"^{_NUMBER}$"})

    def dict_schema(self, schema: core_schema.DictSchema) -> Schema:
        described = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":  # a schedule
            described["propertyNames"] = {"pattern": _COUNT}
        return described

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        described = super().function_before_schema(schema)
        if schema["function"]["function"] is read_style:
            return _either({"enum": [*STYLES, *STYLE_SPELLINGS]}, _REFERENCE)
        if schema["function"]["function"] is read_optimizer_name:
            return _either({"enum": [ADAMW, MUON]}, _REFERENCE)
        if schema["schema"]["type"] in ("tuple", "list", "float"):  # one name, "90,10", "30 min"
            return _either(described, {"type": "string"})
        return described

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        described = super().model_schema(schema)
        described.pop("required", None)
        properties = described.get("properties", {})
        for name, text in attribute_docstrings(schema["cls"]).items():
            if name in properties:
                properties[name]["description"] = text
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


def _either(*choices: Schema) -> Schema:
    flat: list[Schema] = []
    for choice in choices:
        flat += choice["anyOf"] if choice.keys() == {"anyOf"} else [choice]
    return {"anyOf": flat}


def _or_deferred(schema: Schema) -> Schema:
    """Also allow `???` or `${}` in place of any value, including inside lists and schedules."""
    notes = {key: schema[key] for key in _ANNOTATIONS if key in schema}
    rest = {key: value for key, value in schema.items() if key not in notes}
    return _either(_with_deferred_parts(rest), _DEFERRED) | notes


def _with_deferred_parts(schema: Schema) -> Schema:
    parts: Schema = {}
    if "anyOf" in schema:
        parts["anyOf"] = list(map(_with_deferred_parts, schema["anyOf"]))
    if "prefixItems" in schema:
        parts["prefixItems"] = list(map(_or_deferred, schema["prefixItems"]))
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            parts[key] = _or_deferred(schema[key])
    return schema | parts
