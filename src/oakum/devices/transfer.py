"""``to``: moves the arrays in a value to a device."""

from typing import Any

from oakum import frameworks
from oakum._native import CPU
from oakum.devices import choice
from oakum.devices.containers import parts, rebuild
from oakum.devices.device import Device, device_at, usable

_SCALARS = frozenset({int, float, bool, complex, str, bytes, type(None)})


def to(value: Any, device: object = None) -> Any:
    """Moves arrays to a device, by default the current one::

        batch = oakum.to({"pixels": pixels, "names": names})

    It looks inside mappings, sequences, named tuples and dataclasses, keeps their types, and leaves the
    original unchanged. A tensor stays a tensor and a JAX array a JAX array; NumPy and CuPy arrays turn into
    each other. An array that appears twice is moved once. Whatever needs no moving is returned as it is:
    that includes models, and NumPy arrays of text, dates or objects.
    """
    return _Move(usable(device)).visit(value)


class _Move:
    def __init__(self, target: Device) -> None:
        self._target = target
        # By id. The original is kept too, since a lazy container's children would die and pass on their ids.
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._open: set[int] = set()
        self._cyclic: set[int] = set()

    def visit(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        key = id(value)
        if key in self._open:
            self._cyclic.add(key)
            return value
        if key not in self._seen:
            adapter = frameworks.adapter_for(value)
            self._seen[key] = value, self._array(value, adapter) if adapter else self._container(value)
        return self._seen[key][1]

    def _array(self, array: Any, adapter: frameworks.Adapter) -> Any:
        source, target = adapter.place_of(array), self._target._ordinal
        if source == target:
            return array
        # A library that has to switch GPU switches back afterwards, which makes a context on GPU 0.
        involved = usable(device_at(source)) if target == CPU and source is not None else self._target
        entry = choice.enter(involved)
        try:
            return adapter.move(array, target)
        finally:
            choice.leave(entry)

    def _container(self, value: Any) -> Any:
        children = parts(value)
        if children is None:
            return value
        self._open.add(id(value))
        moved = {key: self.visit(child) for key, child in children.items()}
        self._open.remove(id(value))
        if all(moved[key] is child for key, child in children.items()):
            return value
        if id(value) in self._cyclic:
            raise ValueError(
                f"A {type(value).__qualname__} that contains itself cannot move to {self._target}. "
                "Move its arrays one by one."
            )
        return rebuild(value, moved)
