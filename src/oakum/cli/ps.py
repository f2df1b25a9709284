"""``oakum ps``: each card's neighbours."""

import json
import time
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from oakum import _native
from oakum.core.sizes import format_size
from oakum.core.text import printable
from oakum.devices import machine, nvml

_WATCH_SECONDS = 1.0


def ps(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again every second.")] = False,
) -> None:
    """Show who shares each card: this user's Oakum programs and services, and what others hold."""
    if problem := _native.neighbours_problem():
        typer.echo(f"oakum ps: {problem}.", err=True)
        raise typer.Exit(1)
    if as_json:
        print(json.dumps(survey()), flush=True)
        while watch:
            time.sleep(_WATCH_SECONDS)
            print(json.dumps(survey()), flush=True)
        return
    console = Console(markup=False, emoji=False, highlight=False)
    with Live(_tables(survey()), console=console, auto_refresh=False, vertical_overflow="visible") as live:
        while watch:
            time.sleep(_WATCH_SECONDS)
            live.update(_tables(survey()), refresh=True)


def survey() -> list[dict[str, Any]]:
    """It brings nobody back onto a card."""
    entries, cards = _native.survey_neighbours(), []
    for index, card in enumerate(machine.describe().cards):
        groups = sorted(_native.merge_groups(entries, card.uuid), key=lambda each: (-each.on_card, each.pid))
        groups = [
            each for each in groups if each.on_card or each.on_host or each.role is not _native.Role.program
        ]
        free = nvml.free_memory(card.uuid)
        others = None if free is None else max(0, card.total - free - sum(each.on_card for each in groups))
        facts = {"name": card.name, "uuid": card.uuid, "total": card.total, "free": free, "others": others}
        cards.append({"device": f"cuda:{index}", **facts, "neighbours": list(map(_describe, groups))})
    return cards


def _describe(entry: _native.Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "pid": entry.pid,
        "kind": "program" if entry.role is _native.Role.program else "service",
        "state": entry.state.name,
        "on_card": entry.on_card,
        "on_host": entry.on_host,
        "quiet": max(0.0, time.monotonic() - entry.quiet_since),
        "stays_because": (entry.obstacle or None) if entry.has_idle else "it has no idle setting",
    }


def _tables(cards: list[dict[str, Any]]) -> Group:
    parts: list[Text | Table] = []
    for card in cards:
        title = f"{card['device']} ({card['name']}): {format_size(card['total'])}"
        if card["free"] is not None:
            title += f", {format_size(card['free'])} free, {format_size(card['others'])} held by others"
        table = Table("Name", "Pid", "State", "On card", "On host", "Quiet", "Stays because", box=None)
        for each in card["neighbours"]:
            sizes = format_size(each["on_card"]), format_size(each["on_host"])
            cells = each["name"], str(each["pid"]), each["state"], *sizes, f"{each['quiet']:.0f} s"
            table.add_row(*map(printable, [*cells, each["stays_because"] or ""]))
        parts += [Text(title), table if card["neighbours"] else Text(" No neighbours.")]
    return Group(*parts or [Text("There is no GPU.")])
