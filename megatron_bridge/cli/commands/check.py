"""megatron-hooks check"""

import os
import sys
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import Overrides, RecipeName
from megatron_bridge.cli.output import reporting


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    world_size: Annotated[
        int | None, typer.Option(min=1, help="Plan for this many ranks. By default the fewest.")
    ] = None,
    data: Annotated[
        bool | None,
        typer.Option(
            "--data/--no-data",
            help="Read all the data, tokenising what is not prepared, or none of it. "
            "By default it is read if it is here, and prepared or small.",
        ),
    ] = None,
) -> None:
    """Check a recipe and print its plan, without starting ranks or touching the run's folder."""
    from megatron_bridge.cli.plan_report import PlanReport
    from megatron_bridge.planning.plan import check_apart_from_data, load_recipe
    from megatron_bridge.planning.preview import fewest_ranks, preview

    with reporting():
        ranks = world_size or fewest_ranks(recipe, overrides or ())
        checked = load_recipe(recipe, overrides or (), ranks)
        if not data and checked.data.tokenizer != "bytes":
            check_apart_from_data(checked, ranks)  # first, since a hook's file may import torch
            _import_tokenizers_alone()
        print(PlanReport(preview(checked, ranks, read_data=data)))


def _import_tokenizers_alone() -> None:
    """transformers imports torch wherever it finds it, which takes seconds and is not needed."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    try:
        from transformers import AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]
