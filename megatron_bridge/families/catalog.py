"""Finds a family by its name or its `model_type`, among the built-in and the installed ones."""

import functools
from importlib.metadata import EntryPoint

from megatron_bridge import entry_points
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.families.deepseek_v3 import DEEPSEEK_V3
from megatron_bridge.families.esm2 import ESM2
from megatron_bridge.families.gemma2 import GEMMA2
from megatron_bridge.families.gemma3 import GEMMA3
from megatron_bridge.families.gpt import GPT
from megatron_bridge.families.llama import LLAMA
from megatron_bridge.families.mistral import MISTRAL
from megatron_bridge.families.mixtral import MIXTRAL
from megatron_bridge.families.olmo2 import OLMO2
from megatron_bridge.families.olmoe import OLMOE
from megatron_bridge.families.qwen2 import QWEN2
from megatron_bridge.families.qwen2_moe import QWEN2_MOE
from megatron_bridge.families.qwen3 import QWEN3
from megatron_bridge.families.qwen3_moe import QWEN3_MOE
from megatron_bridge.families.smollm3 import SMOLLM3
from megatron_bridge.families.spec import Family

GROUP = "megatron_bridge.families"
TRANSFORMERS = "transformers"
"""The `model.family` under which a model trains as transformers' own module."""

_DENSE = GPT, LLAMA, MISTRAL, QWEN2, QWEN3, SMOLLM3, OLMO2, GEMMA2, GEMMA3, ESM2
_SPARSE = MIXTRAL, QWEN2_MOE, QWEN3_MOE, OLMOE, DEEPSEEK_V3
BUILT_IN = {each.name: each for each in (*_DENSE, *_SPARSE)}
"""A model that its own family cannot export is exported as the first of these that fits it."""

FOR_CUSTOM_MODELS = GPT
"""The traits that are the usual ones in Megatron."""


def family_named(name: str) -> Family:
    """A built-in family needs no look at the installed packages."""
    return BUILT_IN.get(name) or _installed_family(name)


def family_of_type(model_type: object) -> Family | None:
    if (found := _among(list(BUILT_IN.values()), model_type)) is None:
        names = entry_points.installed(GROUP).keys() - BUILT_IN.keys()
        found = _among([_installed_family(name) for name in sorted(names)], model_type)
    return found


def recipe_name(family: Family) -> str:
    """The `model.family` of a pretrained model. Runs of these three have always had `llama`."""
    return LLAMA.name if family in (MISTRAL, QWEN2, QWEN3) else family.name


def _among(families: list[Family], model_type: object) -> Family | None:
    if not isinstance(model_type, str):
        return None
    found = [each for each in families if model_type in (each.model_type, each.multimodal_type)]
    if len(found) > 1:
        raise InputError(
            f"the families {found[0].name} and {found[1].name} both import the model_type "
            f"{model_type}. Uninstall one of their packages."
        )
    return found[0] if found else None


@functools.cache
def _installed_family(name: str) -> Family:
    installed = entry_points.installed(GROUP)
    if name not in installed:
        choices = [*BUILT_IN, *installed, TRANSFORMERS]
        raise InputError(f"there is no family {name!r}. {suggest(name, choices)}")
    if len(entries := installed[name]) > 1:
        packages = " and ".join(map(entry_points.package_of, entries))
        raise InputError(f"{packages} each add a family called {name}. Uninstall one of them.")
    return _load(entries[0])


def _load(entry: EntryPoint) -> Family:
    expected = "a megatron_bridge.families.Family"
    family: Family = entry_points.load(
        entry, lambda loaded: isinstance(loaded, Family), expected, "package.module:NAME"
    )
    subject = f"the family {entry.name} of {entry_points.package_of(entry)}"
    if family.name != entry.name:
        raise InputError(f"{subject} has the name {family.name}. Give it its entry point's name.")
    # Left over from `replace`, it would export the model as something that it is not.
    if owner := _among(list(BUILT_IN.values()), family.model_type):
        raise InputError(
            f"{subject} has the model_type of the family {owner.name}. Give it its own, or None."
        )
    return family
