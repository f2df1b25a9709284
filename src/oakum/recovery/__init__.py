"""The guard, which keeps a call answering inside its own process.

::

    guard ──► call ──► ticket ──► scheduler      where the call runs, and when
                └────► ladder ──► leftovers      what it does when memory runs out
                          └─────► batches, sizing, joining
"""

from oakum.recovery.guard import guard
from oakum.recovery.slots import Slots
from oakum.recovery.stats import GuardStats

__all__ = ["GuardStats", "Slots", "guard"]
