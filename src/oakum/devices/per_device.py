"""``@per_device``: one object for each device."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from oakum.devices.builders import why_unfit
from oakum.devices.copies import Copies
from oakum.devices.device import Device, usable

T = TypeVar("T")


class PerDevice(Generic[T]):
    """What ``per_device`` returns. Call it with no argument for the current device's object."""

    __wrapped__: Callable[[Device], T]

    def __init__(self, build: Callable[[Device], T]) -> None:
        functools.update_wrapper(self, build, updated=())
        self._name: str = getattr(build, "__qualname__", None) or repr(build)
        self._copies = Copies(build, self._name)
        self.__signature__ = inspect.Signature()

    if TYPE_CHECKING:

        def __call__(self) -> T: ...
    else:

        def __call__(self, *args, **kwargs):
            if args or kwargs:
                raise TypeError(
                    f"{self._name}() takes no arguments, and gives the current device's object. "
                    f"To call that object, write {self._name}()(...)."
                )
            return self._copies.on(usable(None))

        def __getattr__(self, name):
            raise AttributeError(
                f"A per_device function has no attribute {name!r}. Call it to get the object: f().{name}."
            )

    def clear(self) -> None:
        """Drops every device's object. The next call builds a new one."""
        self._copies.clear()

    def __repr__(self) -> str:
        return f"<per_device {self._name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        # The objects stay behind. Another process imports the module if it can, and builds its own.
        try:
            found = operator.attrgetter(self._name)(sys.modules.get(self.__module__))
        except AttributeError:
            found = None
        importable = found is self and self.__module__ != "__main__"
        return self._name if importable else (PerDevice, (self.__wrapped__,))


def per_device(build: Callable[[Device], T]) -> PerDevice[T]:
    """Builds an object once for each device, so that a call which falls back to the CPU has a model there::

        @oakum.per_device
        def model(device):
            return load_model().to(device)

        model()(batch)

    ``build`` runs with that device chosen. Threads that ask meanwhile wait for it, and then share the object.
    If it raises, nothing is kept and the next call tries again. Ask for the object each time you need it:
    one that you keep cannot be freed by ``clear``, by ``Device.reset`` or after out-of-memory.
    """
    if problem := why_unfit(build):
        raise TypeError(f"per_device needs a function of one argument, the device, {problem}")
    return PerDevice(build)
