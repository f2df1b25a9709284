"""``oakum plot``: a picture of a timeline."""

import importlib.util
from pathlib import Path
from typing import Annotated, NoReturn

import typer

_FORMATS = (".png", ".svg", ".pdf")


def plot(
    file: Annotated[Path, typer.Argument(help="A timeline, from oakum.record or --record.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .png, .svg or .pdf file. By default FILE's name with .png."),
    ] = None,
) -> None:
    """Draw a timeline: memory by library, with the limit, the faults and the calls."""
    if importlib.util.find_spec("matplotlib") is None:
        _refuse("it needs matplotlib. Install that with: pip install 'oakum[plot]'", 1)
    from oakum.timeline.parsing import read_timeline

    file = file.expanduser()
    try:
        timeline = read_timeline(file)
    except OSError as error:
        _refuse(f"cannot read {str(file)!r}: {error.strerror}.")
    except ValueError as error:
        _refuse(str(error))
    output = file.with_suffix(".png") if output is None else output.expanduser()
    if output.suffix.lower() not in _FORMATS:
        _refuse(f"the output's name must end in {', '.join(_FORMATS)}, and {str(output)!r} does not.")
    if output.exists() and output.samefile(file):
        _refuse(f"the picture would replace the timeline {str(file)!r}. Name another file with -o.")
    from oakum.timeline.picture import draw

    try:
        draw(timeline).savefig(output, format=output.suffix.lower()[1:])
    except OSError as error:
        _refuse(f"cannot write {str(output)!r}: {error.strerror}.")
    print(output)


def _refuse(text: str, status: int = 2) -> NoReturn:
    typer.echo(f"oakum plot: {text}", err=True)
    raise typer.Exit(status)
