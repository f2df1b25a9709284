"""A worker leaves its card without ending, and comes back. One that cannot do either exits."""

import sys

from oakum import _native
from oakum.core.errors import OakumError
from oakum.core.events import emit
from oakum.memory import caches
from oakum.service import weights
from oakum.service.protocol import Leave, Left, Released, Return, Returned, StepAside
from oakum.service.worker import exiting
from oakum.service.worker.forwarding import Forwarder


def leave(order: Leave, index: int, forwarder: Forwarder) -> None:
    if order.parks:
        weights.park()
    if not weights.is_connected():  # It is only a thread of its caller's.
        sys.exit()
    try:
        size, obstacle = 0, _native.reason_to_stay(but_for_weights=True)
        if not obstacle:
            size, obstacle = _move_out(order.reason, index, forwarder)
    except OakumError as error:
        obstacle = str(error)
    if obstacle:
        _native.release_others()
        text = f"The worker exits, and another will load: {obstacle}."
        emit("unload", f"cuda:{index}", "worker", order.reason, text=text)
        sys.exit()
    forwarder.tell(Left(size))


def _move_out(reason: str, index: int, forwarder: Forwarder) -> tuple[int, str]:
    """From the hold on it takes no lock, since a thread that waits for the GPU may have any."""
    exiting.flush_files()  # It may be killed while it waits to return.
    caches.empty_cache(index)
    if not _native.hold_others():
        return 0, "one of its threads is using the GPU"
    weights.unmap()
    forwarder.tell(Released())
    return _native.leave_card(reason)


def come_back(order: Return, index: int, forwarder: Forwarder) -> None:
    is_first = order.others is not None
    extra = (order.others or 0) + is_first * weights.gpu_bytes()
    try:
        with _native.Arrival(index, extra, follows=not is_first):
            is_whole = weights.map_again()
    except OakumError:  # The next worker's load meets the same trouble, and reports it.
        is_whole = False
    if _native.release_others() and is_whole:
        forwarder.tell(Returned())
    else:
        forwarder.tell(StepAside())
        sys.exit()
