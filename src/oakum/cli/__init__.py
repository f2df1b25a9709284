"""The ``oakum`` command."""

import typer

from oakum.cli.doctor import doctor

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(doctor)


@app.callback()
def commands() -> None:
    """Keeps long-running GPU programs answering."""


def main() -> None:
    app(prog_name="oakum")
