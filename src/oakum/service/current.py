"""``current_request`` and ``current_batch``."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol


class _Request(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def levels(self) -> dict[str, int] | None: ...

    deadline: float | None

    def is_cancelled(self) -> bool: ...


class Scope:
    """One run of the user's code. Each has its own unfinished line, so that none ends up in another's."""

    def __init__(self, ticket: int, requests: Sequence[_Request]) -> None:
        self.ticket, self.requests = ticket, requests
        """The ticket's client gets the output. 0 is the owner."""
        self.line = bytearray()


OUTSIDE = Scope(0, ())
scope: ContextVar[Scope] = ContextVar("oakum.scope", default=OUTSIDE)


class RunningRequest:
    def __init__(self, request: _Request) -> None:
        self._request = request

    @property
    def id(self) -> str:
        return self._request.id

    @property
    def deadline(self) -> float | None:
        return self._request.deadline

    @property
    def cancelled(self) -> bool:
        return self._request.is_cancelled()

    def __repr__(self) -> str:
        return f"<request {self.id}>"


def current_request() -> RunningRequest | None:
    """In a service's handler, the request that it is answering::

        for chunk in chunks:
            if oakum.current_request().cancelled:
                break

    It has an ``id``; a ``deadline`` by ``time.monotonic()``, or None; and ``cancelled``, which turns true
    once nobody is waiting for the answer. It is None outside a request, and in a batch of several.
    """
    requests = scope.get().requests
    return RunningRequest(requests[0]) if len(requests) == 1 else None


def current_batch() -> list[RunningRequest]:
    """The same for each request of a batch, in the order of its arguments. Outside a request it is empty."""
    return [RunningRequest(request) for request in scope.get().requests]
