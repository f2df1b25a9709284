"""``oakum status``: how a served model is doing, for people and for probes."""

import dataclasses
import json
import time
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table

from oakum.cli.flags import Socket
from oakum.core.errors import Unavailable
from oakum.core.sizes import format_size
from oakum.core.text import printable

_WATCH_SECONDS = 1.0
_UNREACHABLE = "unreachable"

Status = dict[str, Any]


def status(
    socket: Socket,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one line each time.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Exit 0 unless it has failed or is absent.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it every second, until Ctrl-C.")] = False,
) -> None:
    """Show the state of an `oakum serve`, without waking it. Exit 0 if it takes requests, and 1 if not."""
    from oakum.service.address import read_path

    try:
        path = read_path(socket)
    except ValueError as error:
        typer.echo(f"oakum status: {error}", err=True)
        raise typer.Exit(2) from None
    console = Console(markup=False, emoji=False, highlight=False)
    found = _ask(path)
    try:
        if watch and console.is_terminal and not as_json:
            with Live(_describe(found), console=console, auto_refresh=False) as screen:
                while True:
                    time.sleep(_WATCH_SECONDS)
                    screen.update(_describe(found := _ask(path)), refresh=True)
        while True:
            if as_json:
                print(json.dumps(found), flush=True)
            else:
                console.print(_describe(found), *[""] * watch)
            if not watch:
                break
            time.sleep(_WATCH_SECONDS)
            found = _ask(path)
    except KeyboardInterrupt:
        pass
    passes = found["state"] not in ("failed", _UNREACHABLE) if live else found["ok"]
    raise typer.Exit(0 if passes else 1)


def _ask(path: str) -> Status:
    from oakum.service import health, status, usage
    from oakum.service.client.origin import Server

    try:
        page = Server(path).read_page()
    except Unavailable as error:
        return {"state": _UNREACHABLE, "ok": False, "error": str(error)}
    summary, record = page.summary(), health.read(page)
    found, memory = dataclasses.asdict(record), usage.Meter().read(record.workers, summary.cards)
    for worker in found["workers"]:
        worker["memory"] = memory.workers.get(worker["pid"])
    limits = {device: limit for device, (_, limit) in summary.memory.items()}
    return found | {
        "name": summary.name,
        "pid": summary.pid,
        "uptime": time.time() - summary.began,
        "clients": int(page.cells[status.CLIENTS]),
        "devices": {
            name: {**card._asdict(), "limit": limits.get(name)} for name, card in memory.cards.items()
        },
        "recent_faults": [msgspec.structs.asdict(fault) for fault in summary.recent_faults],
    }


def _describe(found: Status) -> RenderableType:
    if found["state"] == _UNREACHABLE:
        return printable(found["error"])
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    age = found["oldest_running"]
    oldest = [] if age is None else [f"the oldest has run for {_duration(age)}"]
    batches = (
        ["{batches} batches, of {batch_size:.1f} on average".format_map(found)] if found["batches"] else []
    )
    counts = ("faults", "restarts", "retries", "splits", "fallbacks", "isolations")
    sections = {
        "Service": [
            f"{found['name']}, version {found['version']}, pid {found['pid']}, "
            f"up {_duration(found['uptime'])}"
        ],
        "State": list(filter(None, [found["state"], found["reason"]])),
        "Workers": [_worker(worker) for worker in found["workers"]],
        "Queue": ["{queued} waiting, {running} running; clients: {clients}".format_map(found), *oldest],
        "Requests": ["{completed} completed, {failed} failed".format_map(found), *batches],
        "Recovery": [", ".join(f"{name}: {found[name]}" for name in counts)],
        "Memory": [
            f"{format_size(found['shared_bytes'])} of shared weights",
            *(_card(name, card) for name, card in found["devices"].items()),
        ],
        "Faults": [_fault(fault) for fault in reversed(found["recent_faults"])],
    }
    for title, lines in sections.items():
        table.add_row(title, "\n".join(map(printable, lines)) or "none")
    return table


def _worker(worker: Status) -> str:
    memory = "" if worker["memory"] is None else f", {format_size(worker['memory'])}"
    memory += "" if worker["device"] == "cpu" else f", and {format_size(worker['host_memory'])} on the host"
    return f"{worker['role']} on {worker['device']}, pid {worker['pid']}{memory}"


def _card(name: str, card: Status) -> str:
    free = "" if card["free"] is None else f"{format_size(card['free'])} free of "
    limit = "" if card["limit"] is None else f", limit {format_size(card['limit'])}"
    return f"{name}: {free}{format_size(card['total'])}{limit}"


def _fault(fault: Status) -> str:
    place = f" on {fault['device']}" if fault["device"] else ""
    return f"{_duration(time.time() - fault['time'])} ago, {fault['kind']}{place} ({fault['message']})"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"
