"""megatron-hooks hooks"""

import sys
from typing import Annotated

import typer

from megatron_bridge.cli.output import reporting


def hooks(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A hook's name, or file.py:Class, to show in full."),
    ] = None,
) -> None:
    """List the hooks that a recipe can name, with their options and events."""
    from megatron_bridge.cli.hook_report import in_brief, in_full
    from megatron_bridge.planning.hook_catalog import HookCatalog
    from megatron_bridge.planning.hook_setup import hook_reader

    catalog = HookCatalog()
    with reporting():
        if name is None:
            kinds, problems = catalog.load_all()
            texts = [in_brief(each, kind, catalog) for each, kind in kinds.items()]
            texts.append("`megatron-hooks hooks NAME` explains a hook's options.")
        else:
            texts = [in_full(name, hook_reader(catalog).find(name), catalog)]
            problems = list(catalog.clashes([name]))
    typer.echo("\n\n".join(texts))
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
