"""The errors that Oakum raises. A message says what happened, on which device, and what to do."""


class OakumError(Exception):
    """The base of every error below. They all pickle, so they can cross from a worker to its caller.

    ``device`` names the device at fault, such as ``"cuda:0"`` or ``"cpu"``, or is None.
    ``request_id`` is that of the service's request which it ended, if any.
    """

    device: str | None
    request_id: str | None = None

    def __init__(self, *args: object, device: object = None) -> None:
        super().__init__(*args)
        self.device = None if device is None else str(device)

    def __reduce__(self) -> tuple[type["OakumError"], tuple[object, ...], dict[str, object]]:
        # OSError, a base of DeadlineExceeded, pickles in its own way.
        return type(self), self.args, self.__dict__


class OutOfMemory(OakumError, MemoryError):
    """A device's memory ran out. With ``device == "cpu"`` it was host memory, pinned or not."""


class TooLarge(OutOfMemory):
    """The request is above the device's limit or total, so no waiting or tidying can make it fit."""


class ContextLost(OakumError):
    """The GPU's context has faulted. Nothing can repair it in this process."""


class WorkerDied(OakumError):
    """The worker process ended while it was running the request."""


class DeadlineExceeded(OakumError, TimeoutError):
    """The request ran past its ``timeout``."""


class Busy(OakumError):
    """No slot, or no room in the queue, came free in time. The call did not run."""


class BadRequest(OakumError, ValueError):
    """A request's arguments do not fit. Over HTTP it is a 400 with this text. A handler may raise it."""


class Unavailable(OakumError):
    """Something that the call needs is not there: a library, or a service that has failed or closed."""


class NoDevice(OakumError):
    """The GPU is absent or cannot be used from this process."""


class InUse(OakumError):
    """The device is in use, in a way that rules out what was asked."""
