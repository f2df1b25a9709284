"""The ``oakum`` command."""

import sys

from oakum.core import environment


def main() -> None:
    environment.check()
    # `run` stands before someone else's program, and importing Typer would take longer than all its work.
    if sys.argv[1:2] == ["run"]:
        from oakum.cli.run import run

        run(sys.argv[2:])
    from oakum.cli.app import app

    app(prog_name="oakum")
