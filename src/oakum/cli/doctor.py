"""``oakum doctor``: what this machine has, and what to do about anything missing."""

import json
import logging
import platform
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import oakum
from oakum import _native
from oakum.core.errors import NoDevice
from oakum.core.sizes import format_size
from oakum.devices import machine, nvml
from oakum.devices.device import total_memory, usable
from oakum.frameworks import packages


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the driver, the GPUs and the frameworks, and what to do about anything missing."""
    # The log's line about a broken driver only sends its reader here.
    logging.getLogger("oakum").addHandler(logging.NullHandler())
    findings = examine()
    if as_json:
        print(json.dumps(findings, indent=2))
    else:
        show(findings)


def examine() -> dict[str, Any]:
    """Starts no driver and imports no framework."""
    known, found = machine.describe(), packages.installed()
    advice = _driver_advice(known) + (packages.advice(found, known.version) if known.cards else [])
    default = None
    try:
        default = usable(None)
        _native.pool_limit(default._ordinal, total_memory(default))  # This reads the OAKUM_* settings.
    except (NoDevice, ValueError) as error:
        advice.append(str(error).replace("; `oakum doctor` says more", ""))
    return {
        "oakum": oakum.__version__,
        "python": platform.python_version(),
        "driver": {
            "present": known.has_driver,
            "cuda": f"{known.version // 1000}.{known.version % 1000 // 10}" if known.version else None,
            "path": known.path,
            "error": known.error,
            "context_fence": known.context_fence,
            "checkpoints": known.checkpoints,
        },
        "gpus": [
            {"device": f"cuda:{index}", **card._asdict(), "free": nvml.free_memory(card.uuid)}
            for index, card in enumerate(known.cards)
        ],
        "default_device": default and str(default),
        "frameworks": [package._asdict() for package in found],
        "advice": advice,
    }


def _driver_advice(known: machine.Machine) -> list[str]:
    if not known.cards:
        if not known.has_driver:
            remedy = "To use an NVIDIA GPU, install its driver; in Docker, also pass --gpus all."
        elif known.error:
            remedy = "Check that nvidia-smi works. After a driver update, reboot."
        elif known.visible is not None:
            remedy = "Unset CUDA_VISIBLE_DEVICES, or name a GPU that `nvidia-smi -L` lists."
        else:
            remedy = "Check that nvidia-smi lists one; in Docker, pass --gpus all."
        return [f"Work runs on the CPU, because {known.why_absent()}. {remedy}"]
    advice = [
        f"cuda:{index} has no virtual memory management, so it gets the naive pool, which can fragment."
        for index, card in enumerate(known.cards)
        if not card.virtual_memory
    ]
    if not known.context_fence:
        advice.append(
            "This driver makes the pool wait for the GPU before it moves memory between streams. "
            "Update to a driver for CUDA 12.5 or later."
        )
    if not known.checkpoints:
        advice.append(
            "This driver has no checkpoints, so an idle program keeps its context, and an idle service's "
            "workers load again. Update to version 570 (CUDA 12.8) or later."
        )
    if problem := _native.neighbours_problem():
        advice.append(f"Programs cannot make room for each other: {problem}. Set OAKUM_NEIGHBOURS.")
    return advice


def show(findings: dict[str, Any]) -> None:
    driver = findings["driver"]
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("Oakum", f"{findings['oakum']}, on Python {findings['python']}")
    state = driver["error"] or f"CUDA {driver['cuda']}, {driver['path']}"
    table.add_row("Driver", state if driver["present"] else "none")
    if not findings["gpus"]:
        table.add_row("GPUs", "none")
    for card in findings["gpus"]:
        table.add_row(card["device"], _describe_card(card))
    if findings["gpus"]:
        can_leave = driver["checkpoints"] and all(card["free"] is not None for card in findings["gpus"])
        table.add_row(
            "When idle", "leaves the card" if can_leave else "parks pooled memory, and keeps its context"
        )
    table.add_row("Default", findings["default_device"] or "none")
    for package in findings["frameworks"]:
        table.add_row(package["framework"], f"{package['name']} {package['version']}")

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    for line in findings["advice"] or ["Nothing is missing."]:
        console.print(f"\n{line}", soft_wrap=True)  # Unbroken, so that a command can be copied.


def _describe_card(card: dict[str, Any]) -> str:
    free = "" if card["free"] is None else f" ({format_size(card['free'])} free)"
    features = (
        f"{'' if card[feature] else 'no '}{feature.replace('_', ' ')}"
        for feature in ("virtual_memory", "exportable_memory")
    )
    capability = ".".join(map(str, card["compute_capability"]))
    return (
        f"{card['name']}, {format_size(card['total'])}{free}\n"
        f"compute capability {capability}, {', '.join(features)}"
    )
