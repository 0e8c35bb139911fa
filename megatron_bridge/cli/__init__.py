"""The `megatron-hooks` command. This package is internal.

Each command imports its dependencies when it is called, so that `--help` is instant.
"""

import typer

from megatron_bridge.cli.commands.check import check
from megatron_bridge.cli.commands.data import data, prepare
from megatron_bridge.cli.commands.doctor import doctor
from megatron_bridge.cli.commands.evaluate import evaluate
from megatron_bridge.cli.commands.export import export, generate
from megatron_bridge.cli.commands.hooks import hooks, schema
from megatron_bridge.cli.commands.init import InitCommand, init
from megatron_bridge.cli.commands.inspect import inspect
from megatron_bridge.cli.commands.report import report
from megatron_bridge.cli.commands.train import train
from megatron_bridge.cli.commands.verify import verify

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
