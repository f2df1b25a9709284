"""The subcommands."""

import typer

from oakum.cli.doctor import doctor
from oakum.cli.run import SUMMARY, run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(doctor)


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
