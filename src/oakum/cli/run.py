"""``oakum run``: any command, and its children, under one limit."""

import argparse
import contextlib
import os
from typing import TYPE_CHECKING, NoReturn

from oakum import _native
from oakum.cli import folder as run_folder
from oakum.cli import launching
from oakum.core.errors import OakumError
from oakum.memory import demands

if TYPE_CHECKING:
    from oakum.cli.event_file import EventFile

SUMMARY = "Runs a command, and its children, under one GPU memory limit."


def run(arguments: list[str]) -> NoReturn:
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        parser.error("name a command to run, such as: oakum run --limit 4GiB -- python app.py")
    settings = {name: value for name in ("limit", "spill") if (value := getattr(options, name)) is not None}
    environment = launching.first_environment("self")
    try:
        demands.check(settings)
        if idle := demands.read_idle(options.idle):
            environment["OAKUM_IDLE"] = str(idle)
        adopt = options.adopt or demands.spills(settings)
        folder = _native.make_front_folder()
        ledger = None if folder is None else _put_in_front(folder, environment, settings, adopt)
    except ValueError as error:
        parser.error(str(error))
    except (OakumError, OSError, RuntimeError) as error:
        parser.exit(125, f"{parser.prog}: the command was not started: {error}\n")
    if options.record is None and not options.report:
        launching.become(command, environment)
    from oakum.cli.event_file import EventFile

    events = EventFile()
    environment["OAKUM_EVENTS"] = events.path
    if options.record is not None:
        status = _supervise_and_record(parser, options.record, command, environment, settings, ledger, events)
    else:
        status = launching.supervise(command, environment, lambda: None)
    if options.report:
        from oakum.cli.peaks import describe_peaks

        with contextlib.suppress(OSError):  # The command's status matters more than a reader who has gone.
            peaks = describe_peaks(_native.read_ledger(ledger) if ledger else [])
            os.write(2, (peaks + events.describe_absences()).encode())
    launching.end_as(status)


def _supervise_and_record(
    parser: argparse.ArgumentParser,
    path: str,
    command: list[str],
    environment: dict[str, str],
    settings: dict[str, str],
    ledger: str | None,
    events: "EventFile",
) -> int:
    from oakum.memory.settings import configure
    from oakum.timeline.recording import Recording

    try:
        recording = Recording(path)
    except (OakumError, OSError) as error:
        parser.exit(125, f"{parser.prog}: the command was not started, as it cannot be recorded: {error}\n")
    configure(None, settings)  # So that the timeline shows the command's limit.
    environment["OAKUM_RECORDING"] = recording.address
    with contextlib.closing(recording):
        return launching.supervise(command, environment, lambda: recording.start(ledger, events.unheard))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="oakum run",
        usage="%(prog)s [--limit SIZE] [--idle TIME] [--adopt] [--spill SIZE] [--report] [--record FILE] "
        "-- COMMAND...",
        description=SUMMARY,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--limit", metavar="SIZE", help="the most that they may hold on each GPU, such as 4GiB or 50%%")
    add("--idle", metavar="TIME", help="each leaves the card when quiet for so long, such as 5m; or `needed`")
    add("--adopt", action="store_true", help="serve their plain allocations from Oakum's pool")
    add("--spill", metavar="SIZE", help="host memory that may stand in for GPU memory; implies --adopt")
    add("--report", action="store_true", help="print each library's peak on stderr at the end")
    add("--record", metavar="FILE", help="write a timeline there, for Perfetto or `oakum plot`")
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _put_in_front(folder: str, environment: dict[str, str], settings: dict[str, str], adopt: bool) -> str:
    """Adds to ``environment`` what makes a process load the driver through ``folder``. Returns the ledger."""
    ledger = os.path.join(folder, "ledger")
    run_folder.keep(folder, ledger)
    if any(mark in folder for mark in ":;$"):
        raise OSError(f"LD_LIBRARY_PATH cannot hold {folder!r}. Set TMPDIR to a folder with a plainer name.")
    environment["LD_LIBRARY_PATH"] = ":".join(filter(None, [folder, environment.get("LD_LIBRARY_PATH")]))
    environment["OAKUM_FRONT"] = "adopt" if adopt else environment.get("OAKUM_FRONT") or "count"
    environment.update({f"OAKUM_{name.upper()}": value for name, value in settings.items()})
    this_run = f"{environment.get('OAKUM_LIMIT', '').strip()}={ledger}"
    environment["OAKUM_RUNS"] = ":".join(filter(None, [environment.get("OAKUM_RUNS"), this_run]))
    return ledger
