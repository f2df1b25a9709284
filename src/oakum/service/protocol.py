"""What a service's processes say to each other. Devices are text here, such as "cuda:0".

Times are seconds of the monotonic clock. The supervisor reads every message, and opens no pickle.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec

CPU = "cpu"
LONGEST_METHOD = 255
#: The method that describes others, for a client that cannot import them.
DESCRIBE = ":describe"
#: How many items a stream's worker may run ahead of its reader.
STREAM_WINDOW = 8
#: The most requests in one batch, and the most ``concurrency``.
MOST_AT_ONCE = 1024
MOST_PRIORITY = 1000
#: While workers have so many requests, only a worker that has none is sent more.
MOST_SENT = 16384
#: Ending a worker and starting the next take a core, and hold up the driver. A standby's answer goes first.
HEAD_START = 0.03


class Record(msgspec.Struct, array_like=True):
    pass


class Message(Record, tag=True):
    pass


class Block(Record):
    """Where a large value lies in its sender's arena, whose descriptor comes with the message."""

    arena: int
    offset: int
    pickle_start: int
    table_start: int
    size: int


#: A packed value. A small one is its pickle.
Parcel = bytes | Block


class PackedError(Record):
    """An exception that only a client unpickles."""

    pickled: bytes
    kind: str
    summary: str
    traceback: str


class Problem(Record):
    """The makings of an error that the service itself raises. ``kind`` is the name of its class."""

    kind: str
    text: str
    device: str | None = None
    cause: PackedError | None = None


class Cap(Record):
    """At most ``count`` requests of the methods in ``group`` run on a device at once."""

    group: str
    count: int


class Rules(Record):
    """The part of a method's ``guard`` and ``batched`` that says where and when a request runs."""

    wait: float | None = None
    fallback: frozenset[str] = frozenset()
    slots: Cap | None = None
    cpu_slots: Cap | None = None
    devices: frozenset[str] | None = None
    retry: bool = True
    batch: int = 0
    """The most requests in a batch, or 0 if the method is not batched."""
    max_wait: float = 0.0


class Plan(Record):
    """The settings that hold for every version. ``devices`` of None is the default device."""

    name: str
    identity: str
    """Tells this service from a successor on the same socket."""
    devices: tuple[str, ...] | str | None
    workers: int
    standby: int
    cpu_workers: int
    timeout: float | None
    load_timeout: float | None
    idle: float | None
    """Infinity if it leaves only for a neighbour."""
    queue: int
    queue_bytes: int
    rules: Rules
    is_limited: bool
    learns_preload: bool
    concurrency: int = 1
    max_requests: int | None = None
    levels: dict[str, int] = {}
    """Those of the loggers, with which workers begin."""
    reports_requests: bool = False
    """Whether the owner hears of each request of other clients, for its timeline."""


class Extras(Record):
    """What most requests do without."""

    request_id: str | None = None
    priority: int = 0
    levels: dict[str, int] | None = None
    """The caller's loggers that want more than the workers' levels let through."""
    trace: dict[str, str] | None = None
    """The headers of the caller's trace, such as ``traceparent``."""
    is_plain: bool = False
    """Its client knows none of the model's classes, so the worker converts the arguments and the result."""
    is_form: bool = False
    """Its text was never JSON, and so is not base64 where bytes are wanted."""


def request_id(serial: int, extras: Extras | None) -> str:
    return (extras and extras.request_id) or f"{serial:016x}"


# From a client


class Submit(Message):
    """``timeout`` and ``wait`` of None are the service's own, and infinity is no limit."""

    id: int
    method: str
    timeout: float | None
    wait: float | None
    device: str | None
    is_stream: bool
    wants_receipt: bool
    parcel: Parcel
    extras: Extras | None = None


class Submits(Message):
    """It comes with the sender's arena, if any has its arguments in a block."""

    requests: list[Submit]


class Cancel(Message):
    """The request still gets a last message, after which nothing reads its arguments."""

    id: int
    kills: bool


class Credit(Message):
    """How many more items a stream may send. To a worker ``id`` is a ticket, and 0 closes the stream."""

    id: int
    count: int


class Release(Message):
    """A result's block may be used again."""

    block: Block


class Blocked(Message):
    """The thread that waits for this request is the only reader of these paused streams."""

    id: int
    streams: list[int]


class AwaitReady(Message):
    id: int
    restarts: bool


class Reload(Message):
    """It may come with a code archive, and after that a recipe, which ``preload`` goes with."""

    id: int
    preload: tuple[str, ...] | None


class Close(Message):
    """From the owner. ``is_bounded`` says that an order to close ``at_once`` will follow in time."""

    at_once: bool
    is_bounded: bool


# To a client


class Welcome(Message):
    """Comes with the status page. ``row`` is this client's there."""

    client: int
    row: int
    plan: Plan


class Receipt(Message):
    id: int


class Answer(Message):
    """With no parcel it ends a stream, a cancelled request, or a wait."""

    id: int
    device: str | None
    parcel: Parcel | None
    batch: int = 0
    """The size of the batch that gave it."""


class Answers(Message):
    """Comes with one worker's arena, if any of them is a block."""

    answers: list[Answer]


class Item(Message):
    id: int
    device: str
    parcel: Parcel


class Raised(Message):
    id: int
    device: str
    error: PackedError
    request_id: str


class Failed(Message):
    """``is_refused`` says that it has not run, and could be sent again."""

    id: int
    device: str | None
    problem: Problem
    is_refused: bool
    request_id: str | None = None


class Note(Message):
    """Pickled output, a log record or an event. ``event`` is the event's kind.

    ``ticket`` is that of the request whose client gets it, or 0 for the owner. The client gets ``id``.
    """

    pickled: bytes
    event: str | None = None
    ticket: int = 0
    id: int = 0


class Draining(Message):
    """The service takes no more requests, and finishes those that it has."""


class Promoted(Message):
    """To the owner, with the recipe and the code archive that its next supervisor must start from."""

    preload: tuple[str, ...]


class Ended(Message):
    """To the owner, of another client's request."""

    method: str
    arrived: float
    device: str | None
    outcome: str
    batch: int


# To and from a template


class Step(Record):
    """Modules to import, with these changes to the environment, and this path unless it is empty."""

    variables: dict[str, str | None]
    path: list[str]
    modules: list[str]


class Imports(Message):
    steps: list[Step]
    expected: dict[str, str | None]
    """What the steps' variables were once ``load`` had run. The imports suit only a worker that agrees."""


class Importing(Message):
    """A package, or its submodules as "package.*". None says that an ``Imports`` is finished."""

    package: str | None


class Spoiled(Message):
    reason: str


class Fork(Message):
    """Comes with the worker's channel, the store's socket, its board, stdout, stderr and its arena."""

    device: str
    is_fallback: bool
    is_one_of_many: bool
    group: int = 0
    """The service's id among the neighbours on that GPU."""


class Prefork(Message):
    """Comes with a socket on which the new process is to wait for a ``Fork``, and a board for its pid."""


# To and from a worker


class Run(Record):
    """``ticket`` names this sending of a request. See board.py."""

    ticket: int
    method: str
    timeout: float
    is_stream: bool
    arrived: float
    parcel: Parcel
    serial: int
    extras: Extras | None


class Runs(Message):
    """Comes with the arena of each of their blocks, once, in the order in which they first appear."""

    runs: list[Run]


class Exit(Message):
    """With ``parks`` it first copies the shared weights to the host."""

    parks: bool


class Park(Message):
    """The worker unmaps the shared weights, or exits if it cannot. ``copies`` is ``Exit``'s ``parks``."""

    copies: bool
    reason: str


class Parked(Message):
    pass


class Leave(Message):
    """A worker that is parked leaves its GPU, or exits if it cannot."""

    reason: str


class Left(Message):
    size: int


class Return(Message):
    """The first to return makes room for the weights, and ``others`` more bytes. The rest have None."""

    others: int | None


class Returned(Message):
    pass


class GaveWay(Message):
    """A parked worker has not returned, because a neighbour that comes first needs its context's room."""


class StepAside(Message):
    """The worker exits, because it cannot return or a neighbour is ahead of it. That is no failure."""


class Ready(Message):
    footprint: int
    limit: int | None
    imports: Imports
    methods: dict[str, Rules]
    yields: dict[str, bool]
    """For every method, whether it is a generator."""


class OnCard(Message):
    """The UUID of the worker's GPU. It comes with shared weights, and before ``Ready``."""

    card: str


class Mismatch(Message):
    """``load`` has set this variable to another value than the template imported with."""

    variable: str


class LoadFailed(Message):
    error: PackedError
    lacked_room: bool
    may_pass: bool


class Yielded(Message):
    ticket: int
    parcel: Parcel


class Reply(Record):
    """Both flags say that it ran out of memory, and may run again: on the CPU, or after a neighbour."""

    ticket: int
    parcel: Parcel | None = None
    error: PackedError | None = None
    may_divert: bool = False
    gave_way: bool = False


class Replies(Message):
    """``batch`` is the size of the batch that gave them, if any did.

    ``kept`` is memory that running out has left held, for which the worker should be replaced.
    ``is_too_large`` says that it has passed ``max_host_memory``.
    """

    replies: list[Reply]
    batch: int
    kept: int
    is_too_large: bool


class Faulted(Message):
    verdict: str
    hint: str | None
    error: PackedError | None


_encode = msgspec.msgpack.Encoder().encode


def encode(record: Record) -> bytes:
    try:
        return _encode(record)
    except UnicodeEncodeError:  # Text from a file name or an error may hold any bytes.
        return _encode(_escaped(msgspec.to_builtins(record, builtin_types=(bytes,))))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(key): _escaped(each) for key, each in value.items()}
    return [_escaped(each) for each in value] if isinstance(value, list | tuple) else value


def decoder(*kinds: type[Message]) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, kinds)).decode


from_client = decoder(Submit, Submits, Cancel, Credit, Release, Blocked, AwaitReady, Reload, Close)
to_client = decoder(Welcome, Receipt, Answer, Answers, Item, Raised, Failed, Note, Draining, Promoted, Ended)
from_template = decoder(Importing, Spoiled)
to_template = decoder(Imports, Fork, Prefork)
from_worker = decoder(
    OnCard,
    Ready,
    Mismatch,
    LoadFailed,
    Yielded,
    Replies,
    Faulted,
    Note,
    Parked,
    Left,
    Returned,
    GaveWay,
    StepAside,
)
to_worker = decoder(Runs, Credit, Release, Exit, Park, Leave, Return)
