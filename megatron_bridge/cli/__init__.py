"""The `megatron-hooks` command. As a package it is internal.

Commands import what they need late, so that help is instant.
"""

import typer

from megatron_bridge.cli.check import check
from megatron_bridge.cli.data import data
from megatron_bridge.cli.doctor import doctor
from megatron_bridge.cli.evaluate import evaluate
from megatron_bridge.cli.export import export
from megatron_bridge.cli.generate import generate
from megatron_bridge.cli.hooks import hooks
from megatron_bridge.cli.init import InitCommand, init
from megatron_bridge.cli.inspect import inspect
from megatron_bridge.cli.prepare import prepare
from megatron_bridge.cli.report import report
from megatron_bridge.cli.schema import schema
from megatron_bridge.cli.train import train
from megatron_bridge.cli.verify import verify

app = typer.Typer(
    name="megatron-hooks",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=InitCommand)(init)
app.command(no_args_is_help=True)(check)
app.command(no_args_is_help=True)(verify)
app.command()(doctor)
app.command()(hooks)
app.command()(schema)
app.command(no_args_is_help=True)(train)
app.command("eval", no_args_is_help=True)(evaluate)
app.command(no_args_is_help=True)(export)
app.command(no_args_is_help=True)(generate)
app.command(no_args_is_help=True)(inspect)
app.command(no_args_is_help=True)(report)
app.command(no_args_is_help=True)(prepare)
app.command(no_args_is_help=True)(data)


@app.callback()
def _main() -> None:
    """Train language models on Megatron-Core, through a loop of typed events."""
