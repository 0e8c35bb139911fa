"""`report`: writes an HTML page about one or more runs."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import refuse_links, remove_link
from megatron_bridge.storage.scratch import scratch_beside


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One or more run folders.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default report.html in the first run folder."),
    ] = None,
    by: Annotated[
        Literal["step", "samples", "tokens"], typer.Option(help="The x axis of the charts.")
    ] = "step",
) -> None:
    """Write a self-contained HTML report of loss curves and timings. Several runs are overlaid."""
    from megatron_bridge.report.page import render

    page = render(runs, by)
    path = output or runs[0] / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} is no name for a page. Give --output one that ends in .html.")
    try:
        if output is None:
            remove_link(path)
        for run in runs:
            refuse_links(path, run)
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(target) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
            partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}. Set --output.") from None
    print(f"wrote {path}")
