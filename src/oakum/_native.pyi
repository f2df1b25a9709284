"""The C++ core. It speaks of devices by index: a GPU's, or ``CPU``.

It raises the classes of ``oakum.core.errors``, and ``ValueError`` for bad input.
"""

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, final

from oakum.devices.device import Device

CPU: int

# Text

def parse_device(text: str) -> int: ...
def parse_size(name: str, text: str, total: int | None) -> int: ...
def parse_seconds(name: str, text: str) -> float: ...
def format_size(size: int) -> str: ...

# The driver

def describe_driver() -> str:
    """JSON about the driver and its GPUs. Unless the driver has started here, a child process asks it.

    ``{"present": bool, "error": str | null, "version": 13000, "path": str, "gpus": [{"name": str,
    "uuid": "GPU-...", "total": int, "compute_capability": [9, 0], "virtual_memory": bool,
    "exportable_memory": bool}], "context_fence": bool, "checkpoints": bool}``.
    No GPU being visible is not an error.
    """

def driver_started() -> bool:
    """Whether anything in this process has started the driver, and it may be called. Starts nothing."""

def active_gpus() -> list[int]:
    """The GPUs whose primary context is active here, whoever made it. Starts nothing."""

def context_fault(index: int) -> str | None:
    """What killed the GPU's context, or None if it is healthy or absent. Waits for nothing."""

def synchronize(index: int) -> None:
    """Waits for all work on the GPU, if it has a context. Raises ``InUse`` during a known capture."""

def reset(index: int, force: bool) -> None:
    """Drops handles and cache and destroys the context. Raises ``InUse`` or ``ContextLost``."""

# The thread's device

def bind_thread(index: int) -> object:
    """Makes ``index`` this thread's device for C callers and, for a GPU, for CUDA. Returns an undo token."""

def restore_thread(token: object, keep_first: bool = False) -> None:
    """Undoes ``bind_thread``. Makes no context. With ``keep_first``, none becomes GPU 0's, if it exists."""

def set_default_device(index: int | None) -> None:
    """The process default, for ``allocate`` and C callers. None forgets it."""

def connect_devices(
    choice: ContextVar[Any], resolve: Callable[[Any], int], device_at: Callable[[int], Device]
) -> None:
    """Tells ``allocate`` about the layer above.

    ``choice`` holds this thread's or task's ``Device``, or None. ``resolve(spec)`` gives the index of a
    usable device, where None means the current one, and raises ``NoDevice``. ``device_at`` is its inverse.
    ``allocate`` calls ``resolve`` only on a slow path: it remembers the answer for each ``Device`` object,
    and uses ``set_default_device`` when nothing is chosen.
    """

# Memory

@final
class Buffer:
    """Memory from ``allocate``. Array libraries see it, without a copy, as a row of bytes.

    It offers DLPack, and the CUDA array interface on a GPU or the buffer protocol on the host.
    """

    @property
    def ptr(self) -> int:
        """Its address, which is 0 for a size of 0."""

    @property
    def size(self) -> int:
        """The bytes that were asked for."""

    @property
    def device(self) -> Device:
        """The device whose pool it came from."""

    @property
    def pinned(self) -> bool:
        """Whether it is page-locked host memory."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def free(self) -> None:
        """Gives the memory back now, or once other libraries' views of it have gone.

        Any later use, or a second ``free``, raises ``ValueError``.
        """

    def record_stream(self, stream: object) -> None:
        """Declares that ``stream`` uses it too, so that its reuse waits for that work."""

    def write(self, data: object, offset: int = 0) -> None:
        """Copies in bytes or a host array, after the queued work."""

    def read(self, size: int | None = None, offset: int = 0) -> bytes:
        """Copies out ``size`` bytes, by default all the rest, after the queued work."""

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def allocate(
    size: int | str, device: object = None, *, stream: object = None, pinned: bool = False
) -> Buffer:
    """A ``Buffer`` of ``size`` bytes from the device's pool, freed when the last reference to it goes::

        scratch = oakum.allocate("64MiB", stream=stream)

    Its contents are arbitrary. It is ready for work on ``stream``, by default CUDA's legacy stream. With
    ``pinned`` it is page-locked host memory, for fast copies to and from that GPU. It raises ``OutOfMemory``
    if the block does not fit now, and ``TooLarge`` if it never will.
    """

def allocate_at(size: int, index: int, stream: int) -> Buffer:
    """``allocate`` with nothing to resolve, for a framework's allocator hook."""

def begin_capture(index: int, stream: int, begin: Callable[[], None]) -> None:
    """Runs ``begin``, which starts a graph capture on ``stream``, so that the pool knows from the start."""

def configure(index: int | None, settings: dict[str, str | None]) -> None: ...
def pool_memory(index: int) -> tuple[int, int, int]:
    """``(used, cached, peak)``. Starts nothing. Pinned memory counts under ``CPU``."""

def pool_limit(index: int, total: int) -> int | None:
    """The ``limit`` in bytes, on a device of ``total`` bytes. Starts nothing."""

def device_memory(index: int) -> tuple[int, int]:
    """``(free, total)``. Makes a context if the GPU has none."""

def empty_cache(index: int) -> int:
    """Frees the pool's idle memory and idle handles, and returns the bytes. An unused device gives 0."""

def check_pool(index: int) -> None:
    """Raises if one of the pool's invariants is broken."""

# Other libraries, spill and sleep

def load_front() -> None:
    """Loads the inert front if it can, before something else loads the driver. Starts nothing."""

def take_charge(adopt: bool) -> Literal["done", "no_driver", "too_late"]:
    """Loads the front, and holds other libraries to ``limit``. Starts nothing. Adoption never ends."""

def front_mode() -> Literal["absent", "inert", "count", "adopt"]: ...
def make_front_folder() -> str | None:
    """A new private folder to put first on ``LD_LIBRARY_PATH``, for the caller to remove."""

def holders(index: int) -> list[tuple[str, str, bool, int, int]]:
    """This process's ``(GPU's UUID, holder, from the pool, bytes, peak)``. The holder ``""`` is the total."""

def room(index: int) -> int:
    """What is left under that GPU's ``limit``, and under those of the runs around this process."""

def read_ledger(path: str) -> list[tuple[str, str, bool, int, int]]:
    """The same, over all the processes that count in that file."""

def keep_ledger_in(path: str) -> None:
    """Call it before the first allocation. Other processes can then read this one's count."""

def count_in_runs(gpu: str, holder: str, size: int) -> None:
    """Sets what this process keeps alive on the GPU with that UUID, in each ``oakum run`` around it."""

def show_limit(index: int, total: int, for_free: int) -> None:
    """Libraries are told of that total, and of what a limit of ``for_free`` would leave. 0 means its own."""

def spilled_memory(index: int) -> int: ...
def sleep(index: int) -> tuple[int, int]:
    """The bytes parked, and the counted bytes that could not be."""

def wake(index: int) -> int: ...
def is_asleep(index: int) -> bool: ...
def send_notices_to(descriptor: int) -> None:
    """The core writes a line of JSON there for each thing that it does unasked. -1 sends them to stderr."""

# Handles

@final
class Loan:
    @property
    def value(self) -> Any: ...
    def give_back(self) -> None: ...

@final
class HandlePool:
    def __init__(self, create: Callable[[int], Any], destroy: Callable[[Any], object]) -> None: ...
    def borrow(self, index: int) -> Loan: ...
    def close(self) -> None: ...

def library_loaded(library: str) -> bool: ...
def borrow_handle(library: str, index: int, stream: object) -> Loan: ...

# Memory that processes share

@final
class File:
    """A descriptor that closes with its last reference, so never under a thread that is using it."""

    def __init__(self, fd: int) -> None: ...
    @property
    def fd(self) -> int: ...
    def detach(self) -> int: ...

def compare_exchange(address: int, expected: int, desired: int, /) -> bool:
    """Atomically replaces the 64-bit integer there, if it is as expected. Returns whether it was."""

class HostMapping:
    """Part of a file, mapped until the last alias and view go. It keeps no descriptor.

    Its buffer always claims to be writable. Writing to one that is not is a segmentation fault.
    """

    def __init__(
        self, descriptor: int, offset: int, size: int, writable: bool, private: bool = False
    ) -> None:
        """With ``private``, a write copies the page, and no other mapping sees it."""

    @property
    def ptr(self) -> int: ...
    @property
    def size(self) -> int: ...
    def make_private(self) -> None:
        """For a private mapping: copies every page, so that it no longer follows the file."""

    def is_unwritten(self) -> bool:
        """For a private mapping: whether every page still follows the file. False if there is no telling."""

    def alias(self) -> HostMapping:
        """Another object for the same addresses. A weak reference to it tells when its views have gone."""

    def erase(self) -> None:
        """Frees the pages of a writable mapping, for every process."""

    def prefault(self, size: int, /) -> None:
        """Sets up the first ``size`` bytes at once, which is quicker than a fault for each page."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class GpuRange:
    """Addresses on a GPU, backed from the front in chunks of whole ``shareable_page``s. For one thread."""

    def __init__(self, index: int, size: int) -> None: ...
    @property
    def ptr(self) -> int: ...
    @property
    def mapped(self) -> int: ...
    def grow(self, size: int, asks: bool = True) -> int:
        """Adds new, writable memory, and returns a descriptor that keeps it alive in any process."""

    def attach(self, descriptor: int, size: int, /) -> None:
        """Adds, read-only, the memory of a descriptor from ``grow``. The caller keeps the descriptor."""

    def unmap(self) -> None:
        """Waits for the GPU and unmaps everything, but keeps the addresses."""

    def close(self) -> None:
        """Gives up the addresses too, as dropping the range does."""

def transfer(index: int, on_gpu: int, on_host: int, size: int, to_host: bool) -> None:
    """A large copy between a GPU and ordinary host memory, by several threads."""

def shareable_page(index: int, /) -> int:
    """The unit in which the GPU shares memory, or 0 if a trial shows that it cannot."""

def copy_bytes(to_device: int, to: int, from_device: int, source: int, size: int, /) -> None:
    """Copies between addresses and waits for the copy, but not for earlier work on other streams."""

def address_of(buffer: object, /) -> int:
    """Where a contiguous buffer starts."""

def announce_writes(start: int, size: int, message: str, /) -> None:
    """A segmentation fault in this range, which must stay mapped for good, first prints ``message``."""

# Leaving the card

@final
class Inquiry:
    """A block that only asks: it is no work, and keeps the process from leaving. False if that is away."""

    def __enter__(self) -> bool: ...
    def __exit__(self, *ending: object) -> None: ...

@final
class Arrival:
    """Brings the process back, and keeps ``extra`` more bytes of the GPU for it until the block ends."""

    def __init__(self, index: int, extra: int, follows: bool) -> None: ...
    def __enter__(self) -> bool:
        """False if its context has stayed on the card, and must now leave for a neighbour who comes first."""

    def __exit__(self, *ending: object) -> None: ...

def want_gate(is_wanted: bool, /) -> None:
    """Says, before the front loads, whether this process may ever sleep. Importing the core says yes."""

def has_gate() -> bool:
    """Whether every driver call of other libraries is seen."""

def idle_setting() -> float | None: ...
def set_idle(seconds: float, /) -> None:
    """With infinity the process leaves only for a neighbour."""

def note_trimmed() -> None:
    """Answers a "trim" notice."""

def is_away() -> bool: ...
def reason_to_stay(but_for_weights: bool = False) -> str:
    """A clause, or nothing."""

def leave_card(reason: str, /) -> tuple[int, str]:
    """The bytes that are now on the host, and why the process has stayed, if it has. Raises ``InUse``."""

def return_to_card() -> int: ...
def publish_size() -> None:
    """Tells the neighbours what the process holds now. During a hold no other thread can find that out."""

def hold_others() -> bool:
    """Makes other threads' driver calls wait. False if one does not come out of the driver."""

def admit_holder(may_enter: bool, /) -> None:
    """Whether the thread that holds the others may itself use the GPU. If not, it gets an error."""

def release_others() -> bool:
    """Returns whether all could wait. One that holds the GIL cannot, and gets an error."""

# Neighbours

class Role(enum.Enum):
    program = 0
    service = 1
    worker = 2
    allocation = 3
    returning = 4
    waking = 5
    measuring = 6
    starting = 7

class Whereabouts(enum.Enum):
    present = 0
    parked = 1
    leaving = 2
    away = 3
    arriving = 4
    waiting = 5
    taking = 6

@final
class Entry:
    """One process on one card, or one claim, as ``native/neighbours/entry.hpp`` describes."""

    id: int
    group: int
    role: Role
    state: Whereabouts
    pid: int
    has_idle: int
    on_card: int
    weights: int
    on_host: int
    updated: float
    since: float
    quiet_since: float
    swap_seconds: float
    card: str
    name: str
    obstacle: str

@final
class Listing:
    """A file of entries in the neighbours' folder, and a pipe for messages."""

    @property
    def id(self) -> int: ...
    @property
    def pipe(self) -> int:
        """It may change at any ``publish``, and is -1 without a usable folder."""

    def publish(self, entries: list[Entry], /) -> None: ...
    def withdraw(self) -> None: ...
    def askers(self) -> list[tuple[str, float, bool]]:
        """Reads the messages. Of each who asks for room: the name, the deadline, and if parking will do."""

def card_of(index: int, /) -> str: ...
def free_on_card(uuid: str, /) -> int | None:
    """By NVML. While this process is away, a child asks it."""

def neighbours_problem() -> str: ...
def survey_neighbours() -> list[Entry]: ...
def merge_groups(entries: list[Entry], card: str, /) -> list[Entry]: ...
def decide(
    claim: Entry, free: int, entries: list[Entry], now: float, patience: float, /
) -> tuple[Literal["take", "wait", "hopeless", "give way"], list[Entry]]: ...
def join_service(group: int, name: str, /) -> None: ...
def make_room(index: int, size: int, /) -> bool:
    """Asks the neighbours for ``size`` bytes, or with 0 for more than is free. True if they made room."""

def recent_refusal() -> tuple[bool, str] | None:
    """If this process has just asked in vain: whether it gave way to another, and who holds the card."""
