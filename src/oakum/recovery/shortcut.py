"""The usual call: one seat to take, no batch to cut, and nothing else running.

It does what ``Call.run`` would, written out, because its budget is the time of a few dozen function calls.
"""

from threading import get_ident
from typing import Any, Protocol

from oakum.core.spans import listeners
from oakum.devices.choice import enter, leave
from oakum.devices.copies import mark
from oakum.devices.device import chosen, current
from oakum.devices.transfer import to
from oakum.recovery.arguments import save
from oakum.recovery.attempts import Job
from oakum.recovery.call import CPU, Call, only_device
from oakum.recovery.failures import diagnose, lost
from oakum.recovery.ladder import Ladder
from oakum.recovery.leftovers import baseline
from oakum.recovery.scheduler import admit_if_idle, release


class _HasJob(Protocol):
    _job: Job


def call_guarded(guarded: _HasJob, /, *args: Any, **kwargs: Any) -> Any:
    job = guarded._job
    policy = job.policy
    device = current() if policy.devices is None else chosen() or only_device.get(policy.devices)
    call = Call()
    call.job, call.args, call.kwargs = job, args, kwargs
    if lost or listeners or device is None or device not in job.usual_seats:
        return call.run()
    if job.splitter is not None and not job.splitter.goes_whole(args, kwargs, job.fits, device):
        return call.run()
    call.thread = get_ident()
    tally = job.tally
    try:
        try:
            if not admit_if_idle(call, job.usual_seats[device]):
                return call.run()
            tally.calls[call] = None
            call.saved = (
                save((*args, *kwargs.values()) if kwargs else args, []) if job.saves_arguments else []
            )
            since, before = mark(), None
            try:
                before = baseline(device)
                entry = enter(device)
                try:
                    result = job.function(*args, **kwargs)
                    if policy.result_device is not None:
                        result = to(result, policy.result_device)
                finally:
                    leave(entry)
            except Exception as error:
                if (failure := diagnose(error, device)) is None:
                    raise
            else:
                tally.end(call, "cpu_calls" if device is CPU else "gpu_calls")
                return result
            call.find_batch()
            return call.finish(device, Ladder(call, device, whole=True).climb(failure, since, before))
        finally:
            release(call)
    except BaseException:
        call.close()
        raise
