"""megatron-hooks data"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_bridge.cli.arguments import Overrides
from megatron_bridge.cli.output import reporting
from megatron_bridge.cli.terminal import as_plain_text

if TYPE_CHECKING:
    from megatron_bridge.planning.replay import SeenSample


def data(
    recipe: Annotated[
        str, typer.Argument(help="A YAML file, a bundled recipe's name, or a run's folder.")
    ],
    overrides: Overrides = None,
    step: Annotated[int, typer.Option(min=1, help="Counted from 1.")] = 1,
    as_json: Annotated[
        bool, typer.Option("--json", help="A line a sample, with its token ids.")
    ] = False,
) -> None:
    """Show what a step trains on, decoded, and where it comes from.

    Text between ⟦ and ⟧ is context only: no loss is taken on it. For a masked language model
    the tokens to predict stand between [ and ], and --json shows what it is given in their place.
    """
    from megatron_bridge.planning.plan import open_data
    from megatron_bridge.planning.replay import samples_of_step

    with reporting():
        if (Path(recipe) / "recipe.yaml").is_file():
            folder = json.dumps(str(Path(recipe).absolute()).replace("${", "\\${"))
            recipe, overrides = f"{recipe}/recipe.yaml", [f"run_dir={folder}", *(overrides or ())]
        loaded, corpus = open_data(recipe, overrides or ())
        for row, sample in enumerate(samples_of_step(loaded, corpus, step)):
            if as_json:
                print(json.dumps(dataclasses.asdict(sample)))
            else:
                print(_as_text(row, sample, loaded.model.is_encoder))


def _as_text(row: int, sample: "SeenSample", is_masked: bool) -> str:
    lines = [f"row {row}: sample {sample.sample_id}, from {sample.source}"]
    for document in sample.documents:
        context, predicted = ("{}", "[{}]") if is_masked else ("⟦{}⟧", "{}")
        text = "".join(
            (predicted if trained else context).format(each) for each, trained in document.passages
        )
        lines += [f"  {origin}" for origin in document.origins]
        lines += [f"    | {line}" for line in text.split("\n")]
    return as_plain_text("\n".join(lines))
