"""The subcommands."""

from typing import Annotated

import typer

import oakum
from oakum.cli.control import reload, restart
from oakum.cli.doctor import doctor
from oakum.cli.plot import plot
from oakum.cli.ps import ps
from oakum.cli.run import SUMMARY, run
from oakum.cli.serve import serve
from oakum.cli.status import status

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(doctor)
app.command()(plot)
app.command()(ps)
app.command()(reload)
app.command()(restart)
app.command()(serve)
app.command()(status)


@app.command(
    "run",
    help=SUMMARY,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def hand_over(context: typer.Context) -> None:
    run(context.args)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"oakum {oakum.__version__}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Keeps long-running GPU programs answering."""
