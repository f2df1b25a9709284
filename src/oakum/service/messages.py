"""What the supervisor and the other processes say to each other. Devices are text here, such as "cuda:0"."""

from typing import Any, NamedTuple

from oakum.core.events import Event

CPU = "cpu"


class PackedError(NamedTuple):
    """An exception that only the caller unpickles."""

    pickled: bytes
    summary: str
    traceback: str


class Rules(NamedTuple):
    """The part of a guard's policy that says where and when a request runs."""

    wait: float | None
    fallback: frozenset[str]
    slots: int | None
    cpu_slots: int | None
    devices: frozenset[str] | None


class Plan(NamedTuple):
    """The settings that the supervisor needs. ``devices`` of None is the default device."""

    name: str
    devices: tuple[str, ...] | str | None
    workers: int
    standby: int
    cpu_workers: int
    timeout: float | None
    load_timeout: float | None
    idle: float | None
    limited: bool
    falls_back: bool
    preload: tuple[str, ...]
    learns_preload: bool


class LogSettings(NamedTuple):
    levels: dict[str, int]
    has_handlers: bool
    """Whether the caller's root logger has any."""


class Recipe(NamedTuple):
    """What a worker needs. The user's objects stay pickled until it has been forked and has its device."""

    name: str
    load: bytes
    cpu_load: bytes | None
    warmup: bytes | None
    policy: bytes
    memory: dict[str, Any]
    queue_bytes: int
    preload: tuple[str, ...]
    logs: LogSettings
    argv: list[str]
    homes: dict[tuple[str, int], str]
    definitions: dict[str, bytes]
    switches: dict[str, dict[str, Any]]
    generators: dict[str, bytes]


# From a caller


class Hello(NamedTuple):
    """Comes with the caller's arena."""


class Need(NamedTuple):
    device: str


class ExpectTimeout(NamedTuple):
    seconds: float


class Interrupt(NamedTuple):
    worker: int
    ticket: int


class Refresh(NamedTuple):
    """Wakes the service, and may restart it. ``Status.refreshed`` gives the number back."""

    number: int
    restart: bool


class Close(NamedTuple):
    at_once: bool


# To a caller


class Link(NamedTuple):
    """Comes with both ends of the line, both ends of the return, the worker's arena, and its board."""

    worker: int
    pid: int
    device: str
    caller: int
    """What the board calls this caller."""


class Problem(NamedTuple):
    """The makings of one of Oakum's errors."""

    kind: str
    text: str
    device: str | None
    cause: PackedError | None = None


class Departure(NamedTuple):
    """A worker will answer no more. ``ticket`` is this caller's request that it had started, or 0."""

    worker: int
    ticket: int
    problem: Problem | None


class Status(NamedTuple):
    state: str
    workers: tuple[tuple[int, int, str, str], ...]
    """Number, pid, device and role."""
    devices: tuple[str, ...]
    awake: frozenset[str]
    down: dict[str, Problem]
    """The devices that have no worker and cannot load one."""
    settled: bool
    """Every worker and standby is ready."""
    trouble: Problem | None
    """Why it will not settle."""
    methods: dict[str, Rules]
    shared_bytes: int
    memory: dict[str, tuple[int, int | None]]
    """For each device, the bytes of shared weights that are on it, and the service's limit there."""
    refreshed: int = 0
    is_shared: bool = False
    """There are other callers."""
    changed_at: int = 0
    """The same for every caller, so that two can tell which has the later news."""


class Update(NamedTuple):
    """One message, so that whoever hears of a fault already knows which worker has taken over."""

    status: Status
    departures: list[Departure]
    events: list[Event]
    living: frozenset[int]
    """The pids of all workers, loading and leaving ones too."""


class Output(NamedTuple):
    stream: str
    text: str


class Log(NamedTuple):
    fields: dict[str, Any]
    handled: list[tuple[str, list[str]]]
    """The loggers that it reached in the worker, each with its handlers there."""
    was_lowered: bool
    """Only a level that the worker's own code has set lets it through."""


# To and from the template


class Step(NamedTuple):
    """Modules to import, with these changes to the environment, and this path unless it is empty."""

    variables: dict[str, str | None]
    path: list[str]
    modules: list[str]


class Imports(NamedTuple):
    steps: list[Step]
    expected: dict[str, str | None]
    """What the steps' variables were once ``load`` had run. The imports suit only a worker that agrees."""


class Importing(NamedTuple):
    """A package, or its submodules as "package.*". None says that an ``Imports`` is finished."""

    package: str | None


class Spoiled(NamedTuple):
    reason: str


class Fork(NamedTuple):
    """Comes with the worker's wire, the store's socket, its board, stdout and stderr."""

    device: str
    is_fallback: bool
    is_one_of_many: bool


# To and from a worker


class Attach(NamedTuple):
    """Comes with the worker's ends of the line and the return, its arena, and the caller's."""

    caller: int


class Ping(NamedTuple):
    number: int


class Leave(NamedTuple):
    park: bool


class Ready(NamedTuple):
    footprint: int
    limit: int | None
    imports: Imports
    methods: dict[str, Rules]


class Mismatch(NamedTuple):
    """``load`` has set this variable to another value than the template imported with."""

    variable: str


class LoadFailed(NamedTuple):
    error: PackedError


class Faulted(NamedTuple):
    verdict: str
    hint: str | None
    error: PackedError | None


class Leaking(NamedTuple):
    kept: int
