"""The memory layer, for callers who name a device rather than its index."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from oakum.devices.device import Device, device_at, usable
from oakum.memory import demands, handles, notices
from oakum.memory.settings import configure as configure_index

T = TypeVar("T")


def configure(device: object = None, **settings: object) -> None:
    """Changes the pool's settings, on one device or by default on all::

        oakum.configure(limit="80%")
        oakum.configure("cuda:1", pool="round", round_cutoff=26)

    Sizes are bytes, or text such as ``"4GiB"``, ``"1.5G"`` or ``"80%"`` of the device. Each setting also has
    an ``OAKUM_<NAME>`` variable. A bad setting raises ``ValueError``, which names it.
    """
    configure_index(None if device is None else usable(device)._ordinal, settings)
    if demands.spills(settings):
        notices.listen()


def handle(library: str, stream: object = None) -> AbstractContextManager[Any]:
    """Borrows, exclusively, a library's handle for the current GPU, bound to ``stream``::

        with oakum.handle("cublas") as cublas:
            ...

    ``library`` is ``"cublas"``, ``"cublaslt"``, ``"cudnn"``, ``"cusolver"`` or ``"cusparse"``. Handles
    outlive threads and are reused, so there are only as many as were ever borrowed at once.
    """
    return handles.handle(library, usable(None)._ordinal, stream)


class HandlePool(Generic[T]):
    """Handles of any other library, lent to one borrower at a time on each device::

        plans = oakum.HandlePool(make_plan, destroy_plan)
        with plans.borrow() as plan:
            ...

    ``create`` runs on the handle's device, and is given that ``Device`` if it needs an argument.
    ``destroy(handle)`` runs when an idle handle is dropped, as by ``empty_cache``.
    """

    def __init__(
        self, create: Callable[[], T] | Callable[[Device], T], destroy: Callable[[T], object]
    ) -> None:
        if not (callable(create) and callable(destroy)):
            raise TypeError(f"HandlePool needs two functions, not {create!r} and {destroy!r}.")
        self._pool = handles.HandlePool(_by_index(create), destroy)

    def borrow(self, device: object = None) -> AbstractContextManager[T]:
        """A block that holds one handle of the device, by default the current one."""
        loan: AbstractContextManager[T] = self._pool.borrow(usable(device)._ordinal)
        return loan


def _by_index(create: Callable[..., T]) -> Callable[[int], T]:
    try:
        inspect.signature(create).bind()
    except TypeError:
        return lambda index: create(device_at(index))
    except ValueError:  # A native function may have no signature.
        pass
    return lambda index: create()
