"""``sleep()`` and ``wake()``, which keep clear of guarded calls."""

from oakum.core.errors import InUse
from oakum.devices.device import usable
from oakum.memory import parking
from oakum.memory.parking import Parked
from oakum.recovery import scheduler


def sleep(device: object = None, *, context: bool = False) -> Parked:
    """Parks a GPU's pooled memory on the host, so that other programs can have the card::

        oakum.install(adopt=True)
        model = build_model().cuda()
        print(oakum.sleep())
        oakum.wake()

    Caches are emptied first. What is not in the pool stays, and the result says whose it is. With
    ``context=True`` the whole process leaves every card, and holds nothing there. After either, any use of
    the GPU wakes it first, provided that ``install`` or ``oakum run`` came before the GPU libraries.
    It raises ``InUse`` during a guarded call or a graph capture.
    """
    found = usable(device)

    def refuse_if_in_use() -> None:
        places = [seat[0] for _, seat in scheduler.seated()]
        if count := sum(place is found or (context and place.type == "cuda") for place in places):
            calls = "a guarded call is" if count == 1 else f"{count} guarded calls are"
            raise InUse(f"{found} cannot sleep while {calls} running there. Try again later.", device=found)

    if not isinstance(context, bool):
        raise ValueError(f"context must be True or False, not {context!r}.")
    return (parking.leave if context and found.type == "cuda" else parking.sleep)(
        found._ordinal, refuse_if_in_use
    )


def wake(device: object = None) -> int:
    """Brings back what ``sleep`` parked, at the same addresses, and returns the bytes.

    If the GPU no longer has room it raises ``OutOfMemory`` and keeps the host copy, so it can be tried again.
    """
    found = usable(device)
    return 0 if found.type == "cpu" else parking.wake(found._ordinal, "requested")
