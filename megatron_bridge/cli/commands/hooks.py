"""`hooks` and `schema`: list what a recipe can contain."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer


def hooks(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="A hook to describe in full: a name or file.py:Class."
        ),
    ] = None,
) -> None:
    """List the hooks that a recipe can name, with their options and events."""
    from megatron_bridge.cli.hook_report import hook_details, hook_summary
    from megatron_bridge.planning.hook_catalog import HookCatalog
    from megatron_bridge.planning.hook_setup import hook_reader

    catalog = HookCatalog()
    if name is None:
        kinds, problems = catalog.load_all()
        texts = [hook_summary(each, kind, catalog) for each, kind in kinds.items()]
        texts.append("`megatron-hooks hooks NAME` explains a hook's options.")
    else:
        texts = [hook_details(name, hook_reader(catalog).find(name), catalog)]
        problems = list(catalog.clashes([name]))
    typer.echo("\n\n".join(texts))
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)


def schema() -> None:
    """Print the JSON Schema of recipe files, for completion and validation in an editor."""
    from megatron_bridge import losses
    from megatron_bridge.config.json_schema import recipe_schema
    from megatron_bridge.planning.hook_catalog import HookCatalog

    with redirect_stdout(sys.stderr):  # a package may print as it is imported
        hooks, problems = HookCatalog().load_all()
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    print(json.dumps(recipe_schema(hooks, losses.BUILT_IN), indent=2))
