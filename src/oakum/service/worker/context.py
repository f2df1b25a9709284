"""Notices that a worker's context has died, and reports it."""

import contextlib
import signal
import threading
import time
from typing import NoReturn

from oakum import _native
from oakum.core.errors import ContextLost, OakumError
from oakum.devices.device import Device
from oakum.service import errors, weights
from oakum.service.board import HAS_STANDBY
from oakum.service.protocol import HEAD_START, Faulted
from oakum.service.worker import exiting
from oakum.service.worker.forwarding import Forwarder

_LOOK_SECONDS = 0.25


class ContextWatch:
    def __init__(self, device: Device, board: memoryview, forwarder: Forwarder) -> None:
        self._index = device._ordinal if device.type == "cuda" else None
        self._board, self._forwarder = board, forwarder
        self._reporting = threading.Lock()
        self.is_reporting = self._reporting.locked
        if self._index is not None:
            threading.Thread(
                target=self._watch, args=[self._index], name="oakum-context", daemon=True
            ).start()

    def check(self, error: BaseException | None = None) -> None:
        """Waits for the device. If the context has died it does not return, and the supervisor answers."""
        if self._index is not None and (verdict := find_fault(self._index)):
            self._report(verdict, error)

    def _watch(self, index: int) -> None:
        """A request may wait for ever on a thread of its own that the fault has ended."""
        with contextlib.suppress(OakumError):  # The process is exiting.
            while not (verdict := _native.context_fault(index)):
                time.sleep(_LOOK_SECONDS)
            time.sleep(_LOOK_SECONDS)  # If the request notices, its error says more.
            self._report(verdict, None)

    def _report(self, verdict: str, error: BaseException | None) -> NoReturn:
        if self._reporting.acquire(blocking=False):
            self._forwarder.flush()
            hint = weights.explain(error or RuntimeError(f"CUDA error: {verdict}"))
            # The guard's own ContextLost would only advise a new process.
            cause = (error.__cause__ or error) if isinstance(error, ContextLost) else error
            # Read first, since the standby is about to take over.
            pause = HEAD_START * self._board[HAS_STANDBY]
            self._forwarder.tell(Faulted(verdict, hint, None if cause is None else errors.pack(cause)))
            time.sleep(pause)
            exiting.flush_files()  # They hold what earlier requests wrote.
            self._forwarder.hang_up()
        while True:
            signal.pause()


def find_fault(index: int) -> str | None:
    """Waits for the GPU, and says what killed its context, if anything has."""
    try:
        _native.synchronize(index)
    except OakumError:
        return _native.context_fault(index)
    return None
