"""``oakum reload`` and ``oakum restart``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from oakum.cli.flags import Socket, read_seconds
from oakum.core.errors import OakumError
from oakum.core.text import printable

if TYPE_CHECKING:
    from oakum.service.client.client import Client

Timeout = Annotated[
    str, typer.Option(metavar="TIME", help="How long to wait. The server goes on regardless.")
]


def reload(socket: Socket, timeout: Timeout = "none") -> None:
    """Have an `oakum serve` load the code and weights now on disk. If they fail, the old ones go on."""
    _order("reload", socket, lambda client: client.reload(read_seconds("timeout", timeout)))


def restart(socket: Socket, timeout: Timeout = "none") -> None:
    """Have an `oakum serve` replace its workers in turn, with the same code and weights."""
    _order("restart", socket, lambda client: client.restart(read_seconds("timeout", timeout)))


def _order(command: str, path: str, give: Callable[["Client"], object]) -> None:
    import logging

    from oakum.service.client.remote import connect

    logging.getLogger("oakum").setLevel(logging.CRITICAL)  # The server logs the events.
    try:
        with connect(path) as client:
            give(client)
            health = client.health()
    except (ValueError, OakumError) as error:
        # The cause of the cause is the traceback in the worker.
        lines = f"oakum {command}: {error}\n{getattr(error.__cause__, '__cause__', None) or ''}".splitlines()
        typer.echo("\n".join(map(printable, lines)), err=True)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None
    print(f"Version {health.version} is {health.state}.")
