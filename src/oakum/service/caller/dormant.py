"""A service at the top of a module, which its own workers import. Starting it there would never end."""

import traceback
from collections.abc import Callable

from oakum.core.errors import Unavailable
from oakum.core.locks import new_lock
from oakum.service import processes
from oakum.service.caller.connection import Connection
from oakum.service.caller.dispatcher import Limits
from oakum.service.caller.origin import Origin
from oakum.service.caller.session import Session


def is_imported_by_a_service() -> bool:
    """Whether a worker or a template is running the body of a module, however indirectly."""
    return processes.role is not None and any(
        frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals
        for frame, _ in traceback.walk_stack(None)
    )


class DormantSession(Session):
    """Even its settings wait for the first call, since they may name a GPU that a CPU worker cannot see."""

    is_dormant = True

    def __init__(self, name: str, make: Callable[[], tuple[Origin, Limits]]) -> None:
        self.name, self.connection, self.is_closed = name, None, False
        self._make, self._waking = make, new_lock()

    def connect(self) -> Connection:
        with self._waking:
            if self.is_dormant:
                if self.is_closed:
                    raise Unavailable(f"{self.name} has been closed.")
                if is_imported_by_a_service():
                    raise RuntimeError(
                        f"{self.name} was called while a service's worker was importing a module, so each "
                        "worker could start another service. Call it from a function, pass the request as "
                        "warmup, or move load to a module of its own."
                    )
                super().__init__(*self._make())
                self.is_dormant = False
        return super().connect()

    def close(self, timeout: float | None) -> None:
        with self._waking:
            self.is_closed = True
        if not self.is_dormant:
            super().close(timeout)

    def __del__(self) -> None:
        if not self.is_dormant:
            super().__del__()
