"""This process's limit on GPU memory, and the times at which any allocation may fail."""

import oakum
from benchmarks.soak.audit import Spell
from benchmarks.soak.machine import MIB

LIMIT = 64 * MIB
"""On each GPU. The lanes' ordinary work needs under half of it."""

shortage = Spell()
"""A lane is taking all that the limit allows, or has lowered it."""
sabotage = Spell()
"""A driver call has been set to fail."""


def excuse():
    """An ``Entry.excuse`` for a request that begins now, and uses this process's pool."""
    was_short, was_sabotaged = shortage.since_now(), sabotage.since_now()

    def explain(error):
        if isinstance(error, oakum.OutOfMemory) and was_short():
            return "memory had been made short"
        if type(error) in (oakum.OakumError, oakum.OutOfMemory) and was_sabotaged():
            return "a driver call had been made to fail"
        return None

    return explain
