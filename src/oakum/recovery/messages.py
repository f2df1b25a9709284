"""The errors with which a guarded call ends."""

from oakum.core.classification import needed_bytes, summarize
from oakum.core.errors import Busy, ContextLost, OutOfMemory, TooLarge
from oakum.core.sizes import format_size
from oakum.devices.device import Device
from oakum.devices.report import explain
from oakum.recovery import leftovers
from oakum.recovery.failures import Failure
from oakum.recovery.policy import Policy

_TO_THE_CPU = 'Pass fallback={"out_of_memory"} to finish such calls on the CPU.'


def out_of_memory(name: str, policy: Policy, failure: Failure) -> OutOfMemory:
    device, needed = failure.device, needed_bytes(failure.error)
    kind = TooLarge if isinstance(failure.error, TooLarge) else OutOfMemory
    if device.type == "cpu":  # Naming the CPU as its device would say that host memory ran out.
        return kind(
            f"{name} ran out of GPU memory although it was given the CPU ({summarize(failure.error)}). "
            "Have it follow oakum.current(), with another model for the CPU if its library needs a GPU."
        )
    what = "ran out of memory" if needed is None else f"could not get {format_size(needed)}"
    after = f", after {_listed(failure.tried)}" if failure.tried else ""
    if not policy.retry:
        advice = "It was not run again, because of retry=False."
    elif failure.spoiled:
        advice = (
            f"It was not run again, because it had changed its {failure.spoiled} argument in place. "
            "Have it change a copy."
        )
    elif policy.split:
        advice = _TO_THE_CPU
    else:
        advice = f"{_TO_THE_CPU} If it takes a batch, name that in split=."
    return kind(f"{name} {what} on {device}{after}. {advice}\n{explain(device, needed)}", device=device)


def too_large(name: str, device: Device, cost: int) -> TooLarge:
    return TooLarge(
        f"{name} was not run: its cost is {format_size(cost)}, and {device} can never give more than "
        f"{format_size(leftovers.capacity(device))}. {_TO_THE_CPU}",
        device=device,
    )


def context_lost(name: str, policy: Policy, failure: Failure, *, ran: bool) -> ContextLost:
    device, cause = failure.device, failure.verdict or summarize(failure.error)
    if failure.verdict is None:
        return ContextLost(
            f"{name} met a dead CUDA context ({cause}). That of {device} is healthy, so look for the fault "
            "on another GPU or in another process.",
            device=device,
        )
    what = "failed because" if ran else "was not run, because"
    advice = (
        "" if "context_lost" in policy.fallback else ', or pass fallback={"context_lost"} to go on on the CPU'
    )
    return ContextLost(
        f"{name} {what} the context of {device} has faulted ({cause}). Nothing can repair it in this "
        f"process. Run the work in an oakum.Service, which starts a new one by itself{advice}.",
        device=device,
    )


def busy(name: str, policy: Policy, devices: list[Device]) -> Busy:
    advice = "" if devices[0].type == "cpu" else ', or pass fallback={"busy"} to overflow to the CPU'
    return Busy(
        f"{name} was not run: other calls kept {_listed([str(device) for device in devices])} busy for "
        f"wait={policy.wait:g} s. Allow more slots or a longer wait{advice}.",
        device=devices[0] if len(devices) == 1 else None,
    )


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
