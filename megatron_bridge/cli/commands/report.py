"""megatron-hooks report"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_bridge.cli.output import reporting
from megatron_bridge.errors import InputError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default report.html in the first run's folder."),
    ] = None,
    by: Annotated[
        Literal["step", "samples", "tokens"], typer.Option(help="The curves' x axis.")
    ] = "step",
) -> None:
    """Write one self-contained HTML page about a run, or several overlaid."""
    from megatron_bridge.report.page import render

    with reporting():
        page, path = render(runs, by), output or runs[0] / "report.html"
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path} is no name for a page. Give --output one that ends in .html.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Set --output.") from None
        print(f"wrote {path}")
