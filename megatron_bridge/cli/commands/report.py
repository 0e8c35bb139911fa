"""`report`: writes an HTML page about one or more runs."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import refuse_links, remove_link
from megatron_bridge.storage.scratch import scratch_beside


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="The folders or URLs of one or more runs.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="By default report.html in the first run's folder, or here for a URL.",
        ),
    ] = None,
    by: Annotated[
        Literal["step", "samples", "tokens"], typer.Option(help="The x axis of the charts.")
    ] = "step",
) -> None:
    """Write a self-contained HTML report of loss curves and timings. Several runs are overlaid.

    A branch is drawn with the runs that it descends from.
    """
    from megatron_bridge.report.page import render
    from megatron_bridge.storage.locations import locate

    locations = list(map(locate, runs))
    page = render(locations, by)
    path = output or (first if isinstance(first := locations[0], Path) else Path()) / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page. Give --output one that ends in .html.")
    try:
        if output is None:
            remove_link(path)
        for run in locations:
            if isinstance(run, Path):
                refuse_links(path, run)
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(target) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
            partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}. Set --output.") from None
    print(f"wrote {path}")
