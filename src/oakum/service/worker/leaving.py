"""A worker leaves its card without ending, and comes back. One that cannot do either exits."""

import sys

from oakum import _native
from oakum.core.errors import OakumError
from oakum.core.events import emit
from oakum.memory import caches, notices
from oakum.service import weights
from oakum.service.protocol import Leave, Left, Released, Return, Returned, StepAside
from oakum.service.worker import exiting
from oakum.service.worker.forwarding import Forwarder


def leave(order: Leave, index: int, forwarder: Forwarder) -> None:
    if order.parks:
        weights.park()
    if not weights.is_connected():  # It is only a thread of its caller's.
        sys.exit()
    obstacle = _native.reason_to_stay(but_for_weights=True)
    if not obstacle and not _native.hold_others():
        obstacle = "one of its threads is using the GPU"
    if not obstacle:
        exiting.flush_files()  # It may be killed while it waits to return.
        try:
            caches.empty_cache(index)
            weights.unmap()
            forwarder.tell(Released())
            size, obstacle = _native.leave_card(order.reason)
        except OakumError as error:
            obstacle = str(error)
    if obstacle:
        text = f"The worker exits, and another will load: {obstacle}."
        emit("unload", f"cuda:{index}", "worker", order.reason, text=text)
        _native.release_others()
        sys.exit()
    notices.deliver()
    forwarder.flush()
    forwarder.tell(Left(size))


def come_back(order: Return, index: int, forwarder: Forwarder) -> None:
    is_first = order.others is not None
    extra = (order.others or 0) + is_first * weights.gpu_bytes()
    try:
        with _native.Arrival(index, extra, asks=is_first):
            is_whole = weights.map_again()
    except OakumError:  # The next worker's load meets the same trouble, and reports it.
        is_whole = False
    if _native.release_others() and is_whole:
        notices.deliver()
        forwarder.tell(Returned())
    else:
        forwarder.tell(StepAside())
        sys.exit()
