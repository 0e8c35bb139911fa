"""`check`: a dry run, which validates a recipe and prints its plan."""

import os
import sys
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import Overrides, RecipeName, TrustHubCode, trusting


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    world_size: Annotated[
        int | None, typer.Option(min=1, help="Ranks to plan for. By default the fewest that fit.")
    ] = None,
    data: Annotated[
        bool | None,
        typer.Option(
            "--data/--no-data",
            help="Read all the data, tokenising it if needed, or read none of it. "
            "By default, data is read if it is local, and either already tokenised or small.",
        ),
    ] = None,
    trust_code: TrustHubCode = False,
) -> None:
    """Dry run: validate a recipe, and print its plan and memory estimate, without training."""
    from megatron_bridge.cli.plan_report import PlanReport
    from megatron_bridge.config.secret_references import literal_secret_warnings
    from megatron_bridge.planning.plan import check_apart_from_data, load_recipe
    from megatron_bridge.planning.preview import fewest_ranks, preview

    overrides = trusting(overrides, trust_code)
    ranks = world_size or fewest_ranks(recipe, overrides)
    checked = load_recipe(recipe, overrides, ranks)
    if not data and checked.data.tokenizer != "bytes":
        check_apart_from_data(checked, ranks)  # first, since a hook's file may import torch
        _import_tokenizers_alone()
    print(PlanReport(preview(checked, ranks, read_data=data)))
    for warning in literal_secret_warnings(checked.to_dict()):
        print(f"warning: {warning}", file=sys.stderr)


def _import_tokenizers_alone() -> None:
    """Hide torch from transformers, which would spend seconds on importing it needlessly."""
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # about the missing torch
    try:
        from transformers import AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]
