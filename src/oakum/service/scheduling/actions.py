"""What the scheduler tells the supervisor to do, in order."""

from typing import Any

from msgspec import Struct

from oakum.service.protocol import Problem
from oakum.service.scheduling.state import Client, Notice, Request, Worker


class Action(Struct):
    pass


class Send(Action):
    """Has the worker run the request."""

    worker: Worker
    request: Request


class Pass(Action):
    """Gives their clients the replies that the worker has just sent."""

    worker: Worker
    requests: list[Request]


class Recall(Action):
    """Takes back those that the worker has not started. The scheduler's ``recalled`` must follow."""

    worker: Worker
    requests: list[Request]


class Fail(Action):
    """``is_refused`` says that it has not run, and that its client could send it again."""

    request: Request
    problem: Problem
    device: str | None = None
    is_refused: bool = False


class Drop(Action):
    """A request that nobody waits for is over."""

    request: Request


class CloseStream(Action):
    worker: Worker
    request: Request


class Resolve(Action):
    """Ends a client's wait for readiness, or for a reload."""

    client: Client
    id: int
    problem: Problem | None
    is_refused: bool = False
    """It came too late, and may go to the next server."""


class Start(Action):
    worker: Worker


class Notify(Action):
    worker: Worker
    notice: Notice


class Stop(Action):
    """Asks an idle worker to exit."""

    worker: Worker
    parks: bool


class Park(Action):
    """Asks an idle worker to unmap the shared weights. One that could not go on to leave exits."""

    worker: Worker
    copies: bool
    reason: str


class Leave(Action):
    """Asks a parked worker to leave its GPU. One that cannot exits."""

    worker: Worker
    reason: str


class Return(Action):
    """``others`` is as in the message."""

    worker: Worker
    others: int | None


class Kill(Action):
    worker: Worker


class Forget(Action):
    """The last action for a worker that has exited."""

    worker: Worker


class Vacate(Action):
    """Frees a version's shared weights on a device."""

    version: Any
    device: str


class Promote(Action):
    version: Any


class Retire(Action):
    """A version has no workers, and will have none again."""

    version: Any


class Fault(Action):
    """For ``health``."""

    kind: str
    problem: Problem


class Emit(Action):
    """An event, for the request's client if there is a request, and else for all."""

    kind: str
    device: str | None
    reason: str
    details: dict[str, object] = {}
    worker: Worker | None = None
    request: Request | None = None
    request_id: str | None = None
    """Of the request at fault, in an event for all."""
