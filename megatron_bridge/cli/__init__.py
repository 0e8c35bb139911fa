"""The `megatron-hooks` command. This package is internal.

Each command imports its dependencies when it is called, so that `--help` is instant.
"""

import typer

from megatron_bridge.cli.arguments import with_checked_arguments
from megatron_bridge.cli.commands.check import check
from megatron_bridge.cli.commands.data import data, prepare
from megatron_bridge.cli.commands.doctor import doctor
from megatron_bridge.cli.commands.evaluate import evaluate
from megatron_bridge.cli.commands.export import export, generate
from megatron_bridge.cli.commands.hooks import hooks, schema
from megatron_bridge.cli.commands.init import InitCommand, init
from megatron_bridge.cli.commands.inspect import inspect
from megatron_bridge.cli.commands.report import report
from megatron_bridge.cli.commands.signal import signal
from megatron_bridge.cli.commands.train import train
from megatron_bridge.cli.commands.verify import verify
from megatron_bridge.cli.output import reporting

_reported = reporting()  # as a decorator, so that no command handles expected errors itself

app = typer.Typer(
    name="megatron-hooks",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=InitCommand)(_reported(init))
app.command(no_args_is_help=True)(_reported(check))
app.command(no_args_is_help=True)(_reported(verify))
app.command()(doctor)
app.command()(_reported(hooks))
app.command()(schema)
app.command(no_args_is_help=True)(_reported(train))
app.command(no_args_is_help=True)(_reported(signal))
app.command("eval", no_args_is_help=True)(_reported(evaluate))
app.command(no_args_is_help=True)(_reported(export))
app.command(no_args_is_help=True)(_reported(generate))
app.command(no_args_is_help=True)(_reported(inspect))
app.command(no_args_is_help=True)(_reported(report))
app.command(no_args_is_help=True)(_reported(prepare))
app.command(no_args_is_help=True)(_reported(data))
for _command in app.registered_commands:
    assert _command.callback is not None
    _command.callback = with_checked_arguments(_command.callback)


@app.callback()
def _main() -> None:
    """Train language models on Megatron-Core, through a loop of typed events."""
