"""One guarded call: which devices it may use, its wait for one, and steps 4 and 5 of the ladder."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any

from oakum.core.classification import Fault, summarize
from oakum.core.events import emit
from oakum.core.sizes import parse_size
from oakum.core.spans import CallSpan, listeners
from oakum.devices.copies import mark
from oakum.devices.device import Device, chosen, cpu, gpus, usable
from oakum.recovery import leftovers, messages, scheduler
from oakum.recovery.attempts import Attempts, Job
from oakum.recovery.failures import Failure, diagnose, lost
from oakum.recovery.ladder import Ladder
from oakum.recovery.leftovers import baseline
from oakum.recovery.scheduler import Seat
from oakum.recovery.slots import note_use

CPU = cpu()

only_device: dict[object, Device] = {}
"""For each value of ``devices`` that has turned out to name one device."""
os.register_at_fork(after_in_child=only_device.clear)


class Call(Attempts):
    diversion: tuple[Device, str, dict[str, object]] | None = None
    """Which GPU it is leaving and why, if it goes to the CPU."""
    span: CallSpan | None = None

    @classmethod
    def of(cls, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        call = cls()
        call.job, call.args, call.kwargs = job, args, kwargs
        return call

    def run(self, seats: tuple[Seat, ...] = ()) -> Any:
        """Makes the call in this thread. ``seats`` is the plan, if it has been made."""
        if listeners and self.span is None:
            with CallSpan(self.job.name) as self.span:
                return self.run(seats)
        try:
            try:
                self.job.tally.calls[self] = None
                device = self._queue(seats)
                if self.span is not None:
                    self.span.admit(device)
                return self.finish(device, self._run_on(device))
            finally:
                self.close()
        except BaseException:
            self.close()  # Again, in case Ctrl-C landed in the line above.
            raise

    def finish(self, device: Device, result: Any) -> Any:
        """Counts a result. For a ``Failure`` it gets one from the CPU, or raises."""
        if type(result) is Failure:
            result, device = self._fall_back(result), CPU
        self.job.tally.end(self, "cpu_calls" if device is CPU else "gpu_calls")
        return result

    def close(self) -> None:
        self.stand()
        self.job.tally.end(self, "failures")

    # Where it may run

    def plan(self) -> tuple[Seat, ...]:
        """The seats that would do. It raises if there is none."""
        job = self.job
        self.find_batch()
        for slots in filter(None, (job.policy.slots, job.policy.cpu_slots)):
            note_use(slots)
        self.diversion = None
        wanted = self._wanted_devices()
        if len(wanted) == 1 and job.policy.cost is None and not lost:
            [device] = wanted
            job.usual_seats[device] = device, job.policy.cpu_slots if device is CPU else job.policy.slots
            return (self._seat(device),)
        devices = [device for device in wanted if device not in lost]
        if not devices:
            failure = lost[wanted[0]]
            if "context_lost" not in job.policy.fallback:
                raise messages.context_lost(job.name, job.policy, failure, ran=False) from failure.error
            self.diversion = wanted[0], "context_lost", {}
            devices = [CPU]
        elif job.policy.cost is not None and devices != [CPU]:
            devices = self._large_enough(devices, job.policy.cost)
        return tuple(map(self._seat, devices))

    def overflow(self, seats: tuple[Seat, ...]) -> tuple[Seat, ...]:
        """The seats that would do once ``wait`` is over. Raises ``Busy`` unless it may wait on."""
        policy = self.job.policy
        if "busy" in policy.fallback:
            if any(device is CPU for device, _ in seats):
                return seats
            self.diversion = seats[0][0], "busy", {}
            return (*seats, self._seat(CPU))
        if scheduler.withdraw(self) is None:
            raise messages.busy(self.job.name, policy, [device for device, _ in seats])
        return seats

    def _queue(self, seats: tuple[Seat, ...]) -> Device:
        while True:
            seats = seats or self.plan()
            device = self.sit(seats, self.job.policy.wait) or self.sit(self.overflow(seats), None)
            if device is not None and device not in lost:
                return device
            self.stand()  # It died while this call was waiting.
            seats = ()

    def _seat(self, device: Device) -> Seat:
        policy = self.job.policy
        return device, (policy.cpu_slots if device is CPU else policy.slots) or self.default_slots

    def _wanted_devices(self) -> list[Device]:
        devices = self.job.policy.devices
        if devices is None or chosen() is not None:
            return [usable(None)]
        wanted = (gpus() or [CPU]) if devices == "all" else [usable(device) for device in devices]
        if len(wanted) == 1:
            only_device[devices] = wanted[0]
        return wanted

    def _large_enough(self, devices: list[Device], cost: Callable[..., Any]) -> list[Device]:
        job = self.job
        capacities = {device: leftovers.capacity(device) for device in devices if device is not CPU}
        largest = max(capacities, key=capacities.__getitem__)
        self.cost = self._bytes(cost(*self.args, **self.kwargs))
        if (batch := self.batch) is not None:
            size = batch.length
            while self.cost > capacities[largest] and size > 1:
                size = (size + 1) // 2
                pieces = (batch.piece(at, at + size) for at in range(0, batch.length, size))
                self.cost = max(self._bytes(cost(*args, **kwargs)) for args, kwargs in pieces)
            if size < batch.length and self.cost <= capacities[largest]:
                self.largest_piece = size
                job.tally.counts["splits"] += 1
                emit("split", largest, job.name, "cost", size=batch.length, new_size=size)

        fitting = [device for device in devices if device is CPU or self.cost <= capacities[device]]
        if not fitting:
            if "out_of_memory" not in job.policy.fallback:
                raise messages.too_large(job.name, largest, self.cost)
            self.diversion = largest, "out_of_memory", {"cost": self.cost}
            return [CPU]
        # Memory that is held while no call has declared any is not theirs to share: weights, say.
        promised = {device for request, (device, _) in scheduler.seated() if request.cost}
        for device in capacities.keys() - promised:
            scheduler.room[device] = leftovers.room(device)
        return fitting

    def _bytes(self, cost: Any) -> int:
        if isinstance(cost, str):
            return parse_size("cost", cost)
        if isinstance(cost, bool) or not isinstance(cost, numbers.Real) or not 0 <= float(cost) < math.inf:
            raise ValueError(f"The cost of {self.job.name} must be a number of bytes, not {cost!r}.")
        return math.ceil(float(cost))

    # Running

    def _run_on(self, device: Device) -> Any:
        """The result, or a ``Failure``."""
        job = self.job
        if device is CPU:
            if self.span is not None:
                self.span.device = CPU
            self.largest_piece = 0
            if self.diversion is not None:
                source, reason, details = self.diversion
                emit("fallback", source, job.name, reason, **details)
        self.saved = self.save(self.args, self.kwargs)
        if self.batch is not None:
            fit = job.fits.get(self.fit_key(device))
            if self.largest_piece or (fit is not None and fit.size < self.batch.length):
                return Ladder(self, device).climb()
        since, before = mark(), None
        try:
            before = baseline(device)
            return self.attempt(device, job.function, self.args, self.kwargs)
        except Exception as error:
            if (failure := diagnose(error, device)) is None:
                raise
        return Ladder(self, device, whole=True).climb(failure, since, before)

    def _fall_back(self, failure: Failure) -> Any:
        job, policy = self.job, self.job.policy
        if (
            failure.device is not CPU
            and failure.fault in policy.fallback
            and policy.retry
            and not self.cancelled
            and self.rewind(self.saved, failure)
        ):
            self.stand()
            self.alone = False
            self.diversion = failure.device, failure.fault, {"error": summarize(failure.error)}
            self.sit((self._seat(CPU),), None)
            result = self._run_on(CPU)
            if type(result) is not Failure:
                return result
            failure = result
        if failure.fault is Fault.context_lost:
            raise messages.context_lost(job.name, policy, failure, ran=True) from failure.error
        raise messages.out_of_memory(job.name, policy, failure) from failure.error
