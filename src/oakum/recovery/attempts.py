"""Running a guarded function once, and what it takes to run it again."""

from collections.abc import Callable, Hashable
from typing import Any

from oakum.devices.choice import enter, leave
from oakum.devices.device import Device
from oakum.devices.transfer import to
from oakum.recovery import arguments
from oakum.recovery.batches import Arguments, Batch, Splitter
from oakum.recovery.failures import Failure
from oakum.recovery.policy import Policy
from oakum.recovery.scheduler import Seat
from oakum.recovery.sizing import Fit, fit_key
from oakum.recovery.slots import Slots
from oakum.recovery.stats import Tally
from oakum.recovery.ticket import Ticket

# Each running acall has a thread, so where the user has set no cap this one applies.
_ACALL_THREADS = 64


class Job:
    """What the calls of one guarded function share."""

    def __init__(self, function: Callable[..., Any], name: str, policy: Policy) -> None:
        self.function, self.name, self.policy = function, name, policy
        self.splitter = Splitter(function, name, policy.split) if policy.split else None
        self.usual_seats: dict[Device, Seat] = {}
        """By device, once a call has had that one alone to choose from, and no cost to weigh."""
        self.saves_arguments = policy.retry
        self.read_arguments: Callable[[], Arguments] | None = None
        """Gives the running call's arguments afresh, where they come from another process."""
        self.tally = Tally()
        self.fits: dict[Hashable, Fit] = {}
        self.threads = Slots(_ACALL_THREADS)


class Attempts(Ticket):
    """The part of a call that the ladder works with."""

    job: Job
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    # These are defaults on the class, so that an ordinary call does not spend time setting them.
    batch: Batch | None = None
    largest_piece = 0
    """The most items whose ``cost`` fits, if the whole batch's does not."""
    saved: arguments.Saved
    """The arguments as they were before the first attempt."""

    def find_batch(self) -> None:
        if self.job.splitter is not None:
            self.batch = self.job.splitter.find(self.args, self.kwargs)

    def attempt(
        self, device: Device, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        entry = enter(device)
        try:
            result = function(*args, **kwargs)
            destination = self.job.policy.result_device
            return result if destination is None else to(result, destination)
        finally:
            leave(entry)

    def save(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> arguments.Saved:
        return arguments.save((*args, *kwargs.values()), []) if self.job.saves_arguments else []

    def rewind(self, saved: arguments.Saved, failure: Failure) -> bool:
        """Undoes what attempts have done to the arguments. If it cannot, the call must not run again."""
        if self.job.read_arguments is not None:
            self.args, self.kwargs = self.job.read_arguments()
            self.find_batch()
        failure.spoiled = failure.spoiled or arguments.restore(saved)
        return failure.spoiled is None

    def fit_key(self, device: Device) -> Hashable:
        return fit_key(device, self.batch.width if self.batch else 0)
