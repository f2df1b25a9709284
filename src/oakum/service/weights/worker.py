"""``shared_weights``, and the rest of a worker's side."""

import contextlib
import os
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

from oakum import _native
from oakum.core.errors import Unavailable
from oakum.core.locks import new_lock
from oakum.core.notes import add_note
from oakum.frameworks.sharing import is_model
from oakum.service.transport.channel import Socket
from oakum.service.weights import hints
from oakum.service.weights.channel import Key, Message, StoreChannel
from oakum.service.weights.share import Share

if TYPE_CHECKING:
    from oakum.devices.device import Device
    from oakum.service.weights.opening import Mapped

T = TypeVar("T")

_LONGEST_NAME = 1000


class _Weights:
    def __init__(self, channel: Socket, device: "Device", on_shared: Callable[[int], None]) -> None:
        self.pid = os.getpid()
        self.channel, self.device, self.on_shared = StoreChannel(channel), device, on_shared
        self.lock = new_lock()
        self.loading, self.building = True, False
        self.unnamed = 0
        self.shared_bytes = 0
        self.objects: dict[Key, object] = {}
        self.mapped: dict[Key, Mapped] = {}

    def get(self, key: Key, build: Callable[[], object]) -> object:
        if key not in self.objects:
            self.building = True
            try:
                self._obtain(key, build)
            finally:
                self.building = False
        return self.objects[key]

    def ask(self, verb: str, key: Key, share: Share | None = None) -> Message:
        try:
            self.channel.send(verb, key, share)
            answer = self.channel.await_message()
        except EOFError:
            raise Unavailable("The service has stopped.", device=self.device) from None
        if answer.verb == "full" or answer.overflowed:
            raise Unavailable(
                f"Sharing {_describe(key)} needs more open files than the system allows: one for each "
                "256 MiB of GPU memory. Raise `ulimit -n`.",
                device=self.device,
            )
        return answer

    def map_again(self, key: Key, memory: _native.GpuRange) -> bool:
        share, is_mapped = None, False
        try:
            verb, _, share, _ = self.ask("claim", key)
            is_mapped = share is not None and self.mapped[key].map_again(memory, share)
            if is_mapped and verb == "make":
                self.ask("publish", key, share)
        finally:
            if not is_mapped:
                self.channel.send("abandon", key)
            if share:
                share.close()
        return is_mapped

    def _obtain(self, key: Key, build: Callable[[], object]) -> None:
        # The supervisor imports this package too, and needs none of these.
        from oakum.service.weights import opening, packing

        index, what = self.device._ordinal, _describe(key)
        share = None
        try:
            verb, _, share, _ = self.ask("claim", key)
            is_new = share is None
            if share is None:
                share = packing.pack(build, index, what)
            elif share.asleep:
                opening.wake(share, index)
            mapped = opening.Mapped(share, index)
            try:
                value = mapped.unpickle(None if is_new else build)
            except Exception as error:
                if is_new and packing.is_the_objects_fault(error):
                    reason = f"it pickles, but unpickling it raises {error!r}"
                    raise packing.cannot_share(what, reason) from error
                raise
            if verb == "make":
                self.ask("publish", key, share)
            self.shared_bytes += share.bytes_on(str(self.device))
        except BaseException:
            self.channel.send("abandon", key)
            raise
        finally:
            if share:
                share.close()
        self.objects[key], self.mapped[key] = value, mapped
        if mapped.layout.host_size:
            _native.announce_writes(mapped.host.ptr, mapped.layout.host_size, f"\n{hints.WROTE}\n")
        self.on_shared(self.shared_bytes)


_session: _Weights | None = None


def shared_weights(build: Callable[[], T], name: str | None = None) -> T:
    """The object that ``build()`` returns, built once for each device of a ``Service``. Call it in ``load``::

        def load(device):
            model = oakum.shared_weights(lambda: build_model().to(device).eval())
            return lambda batch: model(oakum.to(batch)).argmax(1)

    Its NumPy, CuPy and PyTorch arrays move to read-only memory that outlives every worker, so a new worker
    maps them rather than loading them again, and all workers use one copy. A PyTorch module shares its
    parameters, and each worker gets its own buffers. Everything else in the object is pickled, and an object
    that does not pickle raises ``TypeError``.

    Calls are matched between workers by ``name``, or else by their order. Outside a service, and inside
    another ``build``, this just calls ``build``.
    """
    if not callable(build) or is_model(build):
        raise TypeError(
            f"shared_weights needs a function that builds the object, not the {type(build).__name__} itself. "
            "Write shared_weights(lambda: ...)."
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be text, not {name!r}.")
    if name is not None and len(name) > _LONGEST_NAME:
        raise ValueError(f"name has {len(name):,} characters, and may have {_LONGEST_NAME:,}.")
    session = _session
    if session is None or session.pid != os.getpid():
        return build()
    with session.lock:
        if session.building:  # Later workers skip the outer build, so this call must not count in the order.
            return build()
        if name is not None:
            return cast(T, session.get(str(name), build))
        if not session.loading:
            raise ValueError(
                "After load() has returned, shared_weights needs a name, since workers may not make their "
                "calls in the same order."
            )
        session.unnamed += 1
        return cast(T, session.get(session.unnamed, build))


def connect(channel: Socket, device: "Device", on_shared: Callable[[int], None]) -> None:
    """Makes this process a worker. ``on_shared`` hears each new total of bytes shared on the device."""
    global _session
    _session = _Weights(channel, device, on_shared)


def loaded() -> None:
    """Says that ``load`` has finished, and with it the calls whose order is the same in every worker."""
    if _session:
        _session.loading = False


def park() -> None:
    """Gives the store a host copy of all that is shared on this worker's GPU. Each is made only once."""
    if session := _session:
        with session.lock:
            for key, mapped in session.mapped.items():
                if mapped.gpu and not mapped.has_host_copy:
                    with contextlib.closing(mapped.copy_to_host()) as copy:
                        session.ask("park", key, copy)
                    mapped.has_host_copy = True


def is_connected() -> bool:
    return _session is not None


def _ranges() -> dict[Key, _native.GpuRange]:
    mapped = _session.mapped if _session else {}
    return {key: each.gpu for key, each in mapped.items() if isinstance(each.gpu, _native.GpuRange)}


def gpu_bytes() -> int:
    return _session.shared_bytes if _session else 0


def unmap() -> None:
    """No restore brings imported memory back. The arrays keep their addresses."""
    for memory in _ranges().values():
        memory.unmap()


def map_again() -> bool:
    """False if any of the weights that this worker had no longer exist."""
    return _session is None or all(_session.map_again(*each) for each in _ranges().items())


def explain(error: BaseException) -> str | None:
    """If a write to shared weights can have caused ``error``, notes that on it and returns the note."""
    layouts = [mapped.layout for mapped in list(_session.mapped.values())] if _session else []
    on_gpu, on_host = any(each.chunk_size for each in layouts), any(each.host_size for each in layouts)
    if not (on_gpu or on_host):
        return None
    text = _messages(error)
    refused = isinstance(error, ValueError | TypeError) and hints.HOST_SIGNS.search(text)
    if not ((on_gpu and hints.GPU_SIGNS.search(text)) or (on_host and refused)):
        return None
    add_note(error, hints.MAY_HAVE_WRITTEN)
    return hints.MAY_HAVE_WRITTEN


def _messages(error: BaseException | None) -> str:
    """Those of the error and its causes."""
    seen: dict[int, str] = {}
    while error is not None and id(error) not in seen:
        seen[id(error)] = "".join(traceback.format_exception_only(error))  # It survives a broken __str__.
        error = error.__cause__ or error.__context__
    return "".join(seen.values())


def _describe(key: Key) -> str:
    return (
        f"the weights named {key!r}"
        if isinstance(key, str)
        else f"the weights of call {key} to shared_weights"
    )
