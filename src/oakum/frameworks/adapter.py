"""What Oakum needs to know about a framework. Devices are indexes here, and ``CPU`` is the host."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any, NamedTuple

from oakum._native import CPU


class Usage(NamedTuple):
    """Bytes that a framework holds on one GPU."""

    live: int
    cached: int


class Switch(NamedTuple):
    """A setting of the whole process. ``get`` gives plain data."""

    get: Callable[[], Any]
    set: Callable[[Any], object]

    @classmethod
    def of_attribute(cls, root: object, path: str) -> "Switch":
        *parents, name = path.split(".")
        owner = partial(reduce, getattr, parents, root)
        return cls(lambda: getattr(owner(), name), lambda value: setattr(owner(), name, value))


class Adapter:
    """The defaults describe a framework that never uses a GPU.

    Apart from ``loaded`` and ``load``, call a method only once ``loaded`` is true. Before ``usage``,
    ``empty_cache`` and ``move``, make the GPU concerned the thread's CUDA device.
    """

    name: str
    module_name: str

    def loaded(self) -> bool:
        """Whether the user has imported it. A module that is still being imported is not fit to use."""
        spec = getattr(sys.modules.get(self.module_name), "__spec__", None)
        return spec is not None and not getattr(spec, "_initializing", False)

    def load(self) -> Any:
        """Imports it, for a user who has asked for its arrays."""
        return sys.modules[self.module_name] if self.loaded() else importlib.import_module(self.module_name)

    @property
    def module(self) -> Any:
        return sys.modules[self.module_name]

    # Arrays

    def owns(self, value: object) -> bool:
        raise NotImplementedError

    def join(self, arrays: Sequence[Any]) -> Any:
        """Concatenates along the first axis."""
        return self.module.concatenate(list(arrays))

    def place_of(self, array: Any) -> int | None:
        """The array's device, or None if that is not one of Oakum's."""
        return CPU

    def move(self, array: Any, index: int) -> Any:
        raise NotImplementedError

    # Settings

    def switches(self, module: Any) -> dict[str, Switch]:
        """In the order in which to set them. It may be asked as the last step of the module's import."""
        return {}

    def thread_modes(self) -> Callable[[], AbstractContextManager[object]] | None:
        """Makes blocks that give another thread this one's modes, and afterwards put its own back."""
        return None

    # Devices and their memory

    def device_text(self, spec: object) -> str | None:
        """Text such as ``"cuda:1"``, if ``spec`` is one of the framework's device objects."""
        return None

    def follow(self, index: int) -> AbstractContextManager[object] | None:
        """A block that takes the framework to the thread's CUDA device, unless it is there already."""
        return None

    def started(self) -> bool:
        """Whether it may have state in the contexts of this process. Starts nothing."""
        return False

    def usage(self, index: int) -> Usage:
        return Usage(0, 0)

    def idle_bytes(self, index: int) -> int:
        """What ``empty_cache`` would free although its allocator counts it as live. It may be slow to ask."""
        return 0

    def uses_pool(self) -> bool:
        """Whether it allocates from Oakum's pool."""
        return False

    def empty_cache(self, index: int) -> None:
        return
