"""A worker parks its weights, leaves its card without ending, and comes back. One that cannot exits."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from oakum import _native
from oakum.core.errors import OakumError
from oakum.core.events import emit
from oakum.memory import caches
from oakum.service import weights
from oakum.service.protocol import GaveWay, Leave, Left, Park, Parked, Return, Returned, StepAside
from oakum.service.worker import exiting
from oakum.service.worker.forwarding import Forwarder


class Absence:
    """While it is parked it calls no framework, since a thread that waits for the GPU may have its locks."""

    def __init__(self, index: int, forwarder: Forwarder) -> None:
        self._index, self._forwarder = index, forwarder
        self._is_parked = False

    def park(self, order: Park) -> None:
        if self._is_parked:  # The order has crossed its giving way.
            self._forwarder.tell(Parked())
            return
        if order.copies:
            weights.park()
        if not weights.is_connected():  # It is only a thread of its caller's.
            sys.exit()
        with _admitted():
            self._do_or_exit(self._unmap, order.reason)
            self._is_parked = True
            self._forwarder.tell(Parked())
            _native.publish_size()
        exiting.flush_files()  # It may be killed before it returns. This is slow, so it comes last.

    def leave(self, order: Leave) -> None:
        def checkpoint() -> str:
            size, obstacle = _native.leave_card(order.reason)
            if not obstacle:
                self._forwarder.tell(Left(size))
            return obstacle

        with _admitted():
            self._do_or_exit(checkpoint, order.reason)

    def come_back(self, order: Return) -> None:
        is_first = order.others is not None
        extra = (order.others or 0) + is_first * weights.gpu_bytes()
        try:
            with _admitted(), _native.Arrival(self._index, extra, follows=not is_first) as has_room:
                is_whole = has_room and weights.map_again()
        except OakumError:  # The next worker's load meets the same trouble, and reports it.
            has_room, is_whole = True, False
        if not has_room:
            self._forwarder.tell(GaveWay())
        elif _native.release_others() and is_whole:
            self._is_parked = False
            self._forwarder.tell(Returned())
        else:
            self._forwarder.tell(StepAside())
            sys.exit()

    def _unmap(self) -> str:
        if obstacle := _native.reason_to_stay(but_for_weights=True):
            return obstacle
        caches.empty_cache(self._index)
        if not _native.hold_others():
            return "one of its threads is using the GPU"
        weights.unmap()
        return ""

    def _do_or_exit(self, step: Callable[[], str], reason: str) -> None:
        """``step`` returns what was in its way, if anything."""
        try:
            obstacle = step()
        except OakumError as error:
            obstacle = str(error)
        if obstacle:
            _native.release_others()
            text = f"The worker exits, and another will load: {obstacle}."
            emit("unload", f"cuda:{self._index}", "worker", reason, text=text)
            sys.exit()


@contextlib.contextmanager
def _admitted() -> Iterator[None]:
    """At other times this thread's hold keeps it out too, or a signal handler could read unmapped weights."""
    _native.admit_holder(True)
    try:
        yield
    finally:
        _native.admit_holder(False)
