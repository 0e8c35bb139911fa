"""From a recipe's `loss`, or the caller's own, to the terms that a run computes."""

from contextlib import suppress
from typing import Any

from megatron_bridge.config.errors import InputError, RecipeError, suggest
from megatron_bridge.config.imports import absolute_reference, import_reference
from megatron_bridge.config.loss import LossConfig
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.specs import options_of
from megatron_bridge.losses import BUILT_IN, Loss, RegressionTerm, Term
from megatron_bridge.losses.terms import as_loss

GivenLoss = Term | Loss | None
GIVEN_LOSS = "given in Python"


def build_loss(recipe: Recipe, given: GivenLoss) -> tuple[Loss, LossConfig]:
    """With the section that describes it from any folder, as far as one can."""
    if given is None:
        loss, section = _from_section(recipe)
    else:
        loss = as_loss(given)
        section = LossConfig(terms={name: {"type": GIVEN_LOSS} for name in loss.terms})
        with suppress(ValueError):  # a class from a notebook, say
            section = LossConfig.model_validate(loss)
    if not loss.terms:
        raise RecipeError(f"loss.terms: there are none. {suggest('', BUILT_IN)}")
    terms = {}
    for name, term in loss.terms.items():
        if type(term).per_token is Term.per_token:
            raise RecipeError(f"loss.terms.{name}: {type(term).__name__} must define per_token.")
        if problems := [f"loss.terms.{name}: {each}" for each in term.recipe_problems(recipe)]:
            raise RecipeError(*problems)
        inherits = isinstance(term, RegressionTerm) and term.dtype_policy is None
        terms[name] = (
            term.model_copy(update={"dtype_policy": loss.dtype_policy}) if inherits else term
        )
    return loss.model_copy(update={"terms": terms}), section


def _from_section(recipe: Recipe) -> tuple[Loss, LossConfig]:
    section, terms, problems = recipe.loss, {}, []
    defaults: dict[str, Any] = {"cross_entropy": {}} if recipe.model.reads_tokens else {}
    entries = dict(section.terms)
    for name, entry in (defaults | section.terms).items():
        try:
            if entry is not False:
                terms[name] = _from_entry(name, entry)
            if entry:
                entries[name] = _from_any_folder(entry, terms[name])
        except RecipeError as error:
            problems += [f"loss.terms.{name}.{problem}" for problem in error.problems]
        except InputError as error:
            problems.append(f"loss.terms.{name}: {error}")
    if problems:
        raise RecipeError(*problems)
    loss = Loss(**vars(section) | {"terms": terms})
    return loss, section.model_copy(update={"terms": entries})


def _from_any_folder(entry: dict[Any, Any], term: Term) -> dict[Any, Any]:
    if entry.get("type"):
        entry = entry | {"type": absolute_reference(entry["type"])}
    with suppress(InputError):
        return entry | options_of(term)
    return entry


def _from_entry(name: str, entry: dict[Any, Any]) -> Term:
    options = {str(key): value for key, value in entry.items()}
    if not isinstance(reference := options.pop("type", None) or name, str):
        raise InputError(f"`type` must be a built-in's name or file.py:Name, not {reference!r}.")
    if reference == GIVEN_LOSS:
        raise InputError("it was given in Python, and has no name to import. Give it as `loss=`.")
    if reference not in BUILT_IN and not (entry.get("type") and ":" in reference):
        raise InputError(
            f"no built-in term is called {reference}. {suggest(reference, BUILT_IN)} "
            'A term of your own needs a `type`, such as "my_losses.py:MyTerm".'
        )
    kind = BUILT_IN.get(reference) or import_reference(reference)
    if not (isinstance(kind, type) and issubclass(kind, Term)):
        raise InputError(f"{reference} is not a term. Subclass megatron_bridge.losses.Term.")
    return kind(**options)
