"""The subcommands."""

import typer

from oakum.cli.doctor import doctor
from oakum.cli.plot import plot
from oakum.cli.run import SUMMARY, run
from oakum.cli.serve import serve
from oakum.cli.status import status

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(doctor)
app.command()(plot)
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


@app.callback()
def commands() -> None:
    """Keeps long-running GPU programs answering."""
