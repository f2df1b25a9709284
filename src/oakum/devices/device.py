"""``Device``, the ways to name one, and the current one."""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, SupportsIndex, final

from oakum import _native, frameworks
from oakum._native import CPU
from oakum.core.counts import whole_number
from oakum.core.errors import ContextLost, InUse, NoDevice
from oakum.core.sizes import format_size
from oakum.devices import choice, copies, machine
from oakum.memory import caches

_RESTART = "A new process always works: run the work in a Service, and call Service.restart."


@dataclass(frozen=True, slots=True)
class Memory:
    """A device's memory, in bytes. ``free`` and ``total`` are the device's, and the rest are the pool's.

    ``used`` is after rounding, ``cached`` is held for reuse, ``spilled`` is host memory that stands in for
    the GPU's, and ``limit`` is None where there is none.
    """

    used: int
    cached: int
    peak: int
    spilled: int
    limit: int | None
    free: int
    total: int

    def __str__(self) -> str:
        limit = "" if self.limit is None else f", limit {format_size(self.limit)}"
        spilled = f", {format_size(self.spilled)} spilled" if self.spilled else ""
        return (
            f"{format_size(self.used)} used, {format_size(self.cached)} cached, peak {format_size(self.peak)}"
            f"{spilled}{limit}; {format_size(self.free)} of {format_size(self.total)} free"
        )


@final
class Device(str):
    """The CPU or a GPU. Get one from ``cpu()``, ``gpu()`` or ``device()``.

    ``with device:`` chooses it for a block. A GPU also becomes the thread's CUDA device, so PyTorch, CuPy
    and dlib follow. Leaving restores what was there.

    It is also its own name, ``"cpu"`` or ``"cuda:0"``, so ``model.to(device)`` works in PyTorch.
    """

    # There is one object for each device, so they can be compared by identity.
    __slots__ = ("__weakref__", "_ordinal", "index", "type")

    type: Literal["cpu", "cuda"]
    """The kind of device, as PyTorch names it."""
    index: int  # type: ignore[assignment]
    """A GPU's place in CUDA's order, and 0 for the CPU."""
    #: How the lower layers name it: the GPU's index, or ``CPU``.
    _ordinal: int

    def __new__(cls, spec: object) -> "Device":
        return device(spec)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Device cannot be changed, so {name} cannot be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A Device cannot be changed, so {name} cannot be deleted.")

    def __reduce__(self) -> tuple[object, ...]:
        return device, (str(self),)

    def __repr__(self) -> str:
        return "oakum.cpu()" if self._ordinal == CPU else f"oakum.gpu({self.index})"

    def __enter__(self) -> "Device":
        choice.open_block(usable(self))
        return self

    def __exit__(self, *exception: object) -> None:
        choice.close_block(self)

    @property
    def xp(self) -> Any:
        """NumPy for the CPU, and CuPy for a GPU. CuPy makes new arrays on the thread's CUDA device."""
        return (frameworks.HOST_ARRAYS if usable(self)._ordinal == CPU else frameworks.GPU_ARRAYS).load()

    def memory(self) -> Memory:
        """The pool's figures and the device's. Reading a GPU's free memory needs a context, and makes one."""
        free, total = _native.device_memory(usable(self)._ordinal)
        used, cached, peak = _native.pool_memory(self._ordinal)
        spilled = 0 if self._ordinal == CPU else _native.spilled_memory(self._ordinal)
        return Memory(used, cached, peak, spilled, _native.pool_limit(self._ordinal, total), free, total)

    def empty_cache(self) -> int:
        """Gives unused memory back to the driver, from the pool and the frameworks, and returns the bytes.

        Live data stays. A device that has not been used gives 0, and gets no context.
        """
        return caches.empty_cache(usable(self)._ordinal)

    def reset(self, force: bool = False) -> None:
        """Drops ``per_device`` objects, handles and cache, and destroys the context, freeing all its memory.

        The next use makes a new context. It raises ``InUse`` if buffers are live, if PyTorch, CuPy or JAX
        has started (they would crash), or if another library holds the context. ``force`` overrides only
        the last, and whatever that library had on the GPU is then invalid. A context that has faulted
        cannot be replaced in its process, and raises ``ContextLost``.
        """
        if usable(self)._ordinal == CPU:
            copies.drop_all(self)
            caches.empty_cache(CPU)
            return
        try:
            self._refuse_a_hopeless_reset()  # First, so that it costs nobody their models.
            copies.drop_all(self)
            _native.reset(self._ordinal, bool(force))
        except (InUse, ContextLost) as error:
            raise type(error)(f"{error} {_RESTART}", device=self) from None

    def _refuse_a_hopeless_reset(self) -> None:
        if self._ordinal not in _native.active_gpus():
            return
        if fault := _native.context_fault(self._ordinal):
            raise ContextLost(f"Cannot reset {self}: its context has faulted ({fault}).")
        if names := " and ".join(framework.name for framework in frameworks.started()):
            raise InUse(f"Cannot reset {self}: {names} would crash without its context.")


_devices: dict[int, Device] = {}
_present: set[Device] = set()
_default: Device | None = None
_default_was_set = False


def device_at(ordinal: int) -> Device:
    """The device that the lower layers call ``ordinal``."""
    known = _devices.get(ordinal)
    if known is not None:
        return known
    made = str.__new__(Device, "cpu" if ordinal == CPU else f"cuda:{ordinal}")
    kind, index = ("cpu", 0) if ordinal == CPU else ("cuda", ordinal)
    for name, value in {"type": kind, "index": index, "_ordinal": ordinal}.items():
        object.__setattr__(made, name, value)
    return _devices.setdefault(ordinal, made)


def cpu() -> Device:
    """The CPU."""
    return device_at(CPU)


def gpu(index: int = 0) -> Device:
    """A GPU by its index in CUDA's order. Naming it is free; using an absent one raises ``NoDevice``."""
    return device_at(whole_number("A GPU's index", index, 0))


def device(spec: object = None) -> Device:
    """The device that ``spec`` names: ``"cpu"``, ``"GPU"``, ``"cuda:1"``, ``1``, or a framework's device.

    None means ``current()``.
    """
    if spec is None:
        return current()
    if isinstance(spec, Device):
        return spec
    text = spec if isinstance(spec, str) else frameworks.device_text(spec)
    if text is not None:
        return device_at(_native.parse_device(text))
    if isinstance(spec, SupportsIndex) and not isinstance(spec, bool) and not getattr(spec, "ndim", 0):
        return gpu(operator.index(spec))
    raise ValueError(
        f'{spec!r:.80} is not a device. Name one as "cpu", "gpu", "cuda:1" or a GPU\'s index, '
        "or pass a device of Oakum, PyTorch, CuPy or JAX."
    )


def gpus() -> list[Device]:
    """The usable GPUs, in CUDA's order, after ``CUDA_VISIBLE_DEVICES``. Asking makes no context."""
    return [device_at(index) for index in range(len(machine.describe().cards))]


chosen: Callable[[], Device | None] = choice.choice.get
"""The device that this thread or task has chosen, if any."""


def current() -> Device:
    """This thread's or task's choice, else the process default."""
    return chosen() or _default or _find_default()


def preferred() -> Device | None:
    """``current()`` if it is known without asking the driver."""
    return chosen() or _default


def _find_default() -> Device:
    global _default
    text = os.environ.get("OAKUM_DEVICE", "").strip()
    try:
        found = device(text) if text else next(iter(gpus()), cpu())
    except ValueError as error:
        raise ValueError(f"OAKUM_DEVICE is wrong: {error}") from None
    if _default is None:  # Asking the driver takes a while, and another thread may have set one.
        _default = found
    return _default


def usable(spec: object) -> Device:
    """``device(spec)``, which must be present."""
    found = spec if type(spec) is Device else current() if spec is None else device(spec)
    if found not in _present:
        _check_present(found)
    return found


def _check_present(found: Device) -> None:
    if found._ordinal != CPU:
        known = machine.describe()
        if found.index >= len(known.cards):
            source = ", named by OAKUM_DEVICE," if found is _default and not _default_was_set else ""
            raise NoDevice(
                f"{found}{source} cannot be used, because {known.why_absent()}. "
                "Choose from oakum.gpus() or use oakum.cpu(); `oakum doctor` says more.",
                device=found,
            )
        choice.several_gpus = len(known.cards) > 1
    _present.add(found)


def total_memory(device: Device) -> int:
    """The device's size in bytes. Makes no context."""
    if usable(device)._ordinal == CPU:
        return _native.device_memory(CPU)[1]
    return machine.describe().cards[device.index].total


def set_default(device: object) -> None:
    """Sets the device of every thread and task that has not chosen one.

    It starts as ``OAKUM_DEVICE``, else the first GPU, else the CPU. It changes no thread's CUDA device, so
    other libraries do not follow it; they do follow ``use`` and ``with device:``.
    """
    global _default, _default_was_set
    _default, _default_was_set = usable(device), True
    _native.set_default_device(_default._ordinal)


def use(device: object) -> None:
    """Chooses a device for the rest of this thread or task, or of the enclosing ``with device:`` block."""
    choice.hold_from_now_on(usable(device))


def empty_cache() -> int:
    """``Device.empty_cache`` for every device in use. Returns the bytes released."""
    return sum(caches.empty_cache(ordinal) for ordinal in (*_native.active_gpus(), CPU))


def _resolve(spec: object) -> int:
    found = usable(spec)
    if spec is None and found is _default:
        _native.set_default_device(found._ordinal)
    return found._ordinal


def _forget_the_machine() -> None:
    """A forked worker often sets its own ``CUDA_VISIBLE_DEVICES`` or ``OAKUM_DEVICE``."""
    global _default
    _present.clear()
    if not _default_was_set:
        _default = None
        _native.set_default_device(None)


os.register_at_fork(after_in_child=_forget_the_machine)
_native.connect_devices(choice.choice, _resolve, device_at)
